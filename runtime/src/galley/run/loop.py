"""Drives an algorithm: resume, step, validate, record, save, export."""

import logging
import math
import time
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace

from galley.algorithms.base import POLICY, Algorithm, Job, Metrics, Report
from galley.algorithms.choice import start_algorithm
from galley.credentials import redacted
from galley.errors import InputError, WorkerLost
from galley.files import flush
from galley.journal import append_to_journal, read_journal, rewind_journal
from galley.ops.report.history import read_histories
from galley.ops.report.saving import write_page
from galley.platform import Platform
from galley.recipe import Recipe
from galley.run import checkpoints
from galley.run.announce import announce
from galley.run.display import Display
from galley.run.export import export_dtype
from galley.run.folder import RunFolder
from galley.run.job import open_job
from galley.run.profiling import prepare_traces, traced
from galley.run.pruning import remove_unfinished
from galley.run.saving import Saver
from galley.run.stopping import Stopping
from galley.run.throughput import Throughput
from galley.run.trackers import open_trackers
from galley.run.written import WrittenFolder
from galley.trainer.schedule import learning_rate

logger = logging.getLogger(__name__)


def run_training(
    recipe: Recipe,
    folder: RunFolder,
    display: Display,
    stopping: Stopping,
    here: Platform | None = None,
) -> None:
    allowed = recipe.run.max_restarts
    for attempt in range(allowed + 1):
        try:
            return _attempt(recipe, folder, display, stopping, here)
        except WorkerLost as error:
            if attempt == allowed or stopping.is_due:
                raise
            logger.warning("%s Restart %d of %d.", error, attempt + 1, allowed)


def _attempt(
    recipe: Recipe, folder: RunFolder, display: Display, stopping: Stopping, here: Platform | None
) -> None:
    with ExitStack() as stack:
        job = stack.enter_context(open_job(recipe, folder.base_model, here=here, folder=folder))
        announce(job, folder, display)
        job.reference_file = folder.reference_file
        if saved := checkpoints.saved_progress(folder.checkpoints):
            job.saved_step, job.saved_data_position = saved[-1].step, saved[-1].data_position
        algorithm = start_algorithm(job)
        step = _resume(job, folder, display)
        first_step = step + 1 if step else 0
        folder.write_recipe(recipe)
        for journal in (folder.metrics_file, folder.samples_file):
            rewind_journal(journal, first_step)
        for metrics in read_journal(folder.metrics_file):
            if "train/lowest_reward" in metrics:
                job.scorer.lowest_reward = metrics["train/lowest_reward"]
        trackers = open_trackers(recipe, folder, first_step, stack)
        stack.enter_context(stopping.deferring_signals())

        steps, warned = max(job.recipe.run.steps, step), False
        prepare_traces(folder.profiles, recipe.run.profile, range(first_step, steps + 1))
        throughput = Throughput(job)
        saver = Saver(
            folder.checkpoints, job.trained, job.workers.size, recipe.checkpoint, stopping.note_save
        )
        with saver:
            for step in range(first_step, steps + 1):
                with stopping.timing_a_step():
                    reports = (
                        {"train": _train(job, algorithm, step, folder, throughput)} if step else {}
                    )
                    saver.finish_if_written()
                    if job.validation and (step % recipe.validation.every == 0 or step == steps):
                        reports["val"] = _validate(algorithm, step)
                if metrics := _record(reports, step, recipe, folder):
                    for track in trackers:
                        track(step, metrics)
                    display.show_step(step, steps, metrics)
                    warned = warned or _warn_of_no_signal(metrics, recipe)
                score, every = _score(metrics), recipe.checkpoint.every
                is_regular = every is not None and (step % every == 0 or step == steps)
                stops = stopping.is_due and step < steps
                if saves := step and (stops or is_regular or saver.would_be_best(score)):
                    _save(job, folder, saver, step, score)
                if stops or (saves and stopping.is_due and step < steps):
                    saver.finish()
                    raise stopping.ending(step)
        _finish(job, folder, steps)
        if recipe.checkpoint.keep_best:
            _name_the_best(folder, display)
        if stopping.was_signalled:  # whoever asked must not see a next run begin
            raise stopping.ending(steps)


def _resume(job: Job, folder: RunFolder, display: Display) -> int:
    remove_unfinished(folder.checkpoints)
    if progress := checkpoints.load_newest(folder.checkpoints, job.workers, job.trained):
        job.stream.skip(progress.data_position)
        job.stream.dropped = progress.dropped_rows
        job.stream.bad = progress.bad_rows
        if (finished := folder.record.exported_step or 0) > progress.step:
            logger.warning("The steps up to %d have no checkpoint, so they run again.", finished)
        display.say(f"Resuming after step {progress.step}.")
        return progress.step
    if folder.record.exported_step is not None and folder.model.exists():
        raise InputError(
            f"{folder.path} has finished and kept no checkpoint, so it cannot go on. "
            "Pass --fresh to set it aside and start again."
        )
    if folder.has_begun:
        display.say("The run has no checkpoint, so it starts again from step 0.")
    return 0


def _score(metrics: Metrics) -> float | None:
    score = metrics.get("val/reward", -metrics.get("val/loss", math.nan))
    return score if math.isfinite(score) else None


def _name_the_best(folder: RunFolder, display: Display) -> None:
    if (best := checkpoints.best_checkpoint(folder.checkpoints)) and best.score is not None:
        display.say(
            f"Step {best.step} is the best that is saved: 'galley export --step {best.step}'."
        )
        first = next(iter(read_journal(folder.metrics_file)), {})
        if (start := _score(first)) is not None and start > best.score:
            display.say("The starting model's validation was better still.")


def _save(job: Job, folder: RunFolder, saver: Saver, step: int, score: float | None) -> None:
    for journal in (folder.metrics_file, folder.samples_file):
        flush(journal)  # or a power cut could leave steps that are saved and not recorded
    stream = job.stream
    saver.save(checkpoints.Progress(step, stream.position, stream.dropped, score, stream.bad))


def _finish(job: Job, folder: RunFolder, steps: int) -> None:
    policy = job.trained[POLICY]
    with WrittenFolder(folder.model).replacing() as scratch:
        policy.export(scratch, export_dtype(policy.dtype, steps))
        job.tokenizer.write_chat_settings(scratch, steps)
        folder.mark_exported(None)  # a crash must not leave the old step on the new weights
    if folder.metrics_file.exists():
        write_page(read_histories([folder.path]), folder.report_file)
    folder.mark_exported(steps, job.recipe.run.epochs)


def _train(
    job: Job, algorithm: Algorithm, step: int, folder: RunFolder, throughput: Throughput
) -> Report:
    lr = learning_rate(job.recipe.optimizer, step, job.recipe.run.steps)
    is_traced = step in job.recipe.run.profile
    with traced(job.workers, folder.profiles, step) if is_traced else nullcontext():
        started = time.perf_counter()
        report = algorithm.step(step, lr)
        report.metrics["time/step"] = time.perf_counter() - started
    progress = job.stream.metrics
    report.metrics.update({"train/lr": lr, **progress, **throughput.of_step(report.metrics)})
    return report


def _validate(algorithm: Algorithm, step: int) -> Report:
    started = time.perf_counter()
    report = algorithm.validate(step)
    report.metrics["time/validation"] = time.perf_counter() - started
    return report


def _record(reports: dict[str, Report], step: int, recipe: Recipe, folder: RunFolder) -> Metrics:
    metrics: Metrics = {}
    for split, report in reports.items():
        metrics |= report.metrics
        answers = report.answers[: recipe.logging.samples]
        answers = [
            replace(a, prompt=redacted(a.prompt), response=redacted(a.response)) for a in answers
        ]
        records = ({"step": step, "split": split, **asdict(answer)} for answer in answers)
        append_to_journal(folder.samples_file, records)
    if metrics:
        append_to_journal(folder.metrics_file, [{"step": step, **metrics}])
    return metrics


def _warn_of_no_signal(metrics: Metrics, recipe: Recipe) -> bool:
    starved = metrics.get("train/skipped_groups") == 1 and not metrics["train/reward"] > 0
    if starved:
        cut_off = metrics["train/truncated"]
        limit = recipe.rollout.max_new_tokens
        hint = f" {cut_off:.0%} were cut off at rollout.max_new_tokens={limit}."
        logger.warning(
            "No answer beat its group, so this step had nothing to learn from.%s",
            hint if cut_off else "",
        )
    return starved

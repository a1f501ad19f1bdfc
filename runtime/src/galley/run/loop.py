"""Drives an algorithm: resume, step, validate, record, save, export."""

import logging
import time
from contextlib import ExitStack
from dataclasses import asdict

from galley.algorithms.base import POLICY, Algorithm, Job, Metrics, Report
from galley.algorithms.choice import start_algorithm
from galley.cluster.worker import Worker
from galley.errors import InputError
from galley.files import building, write_text
from galley.journal import append_to_journal, rewind_journal
from galley.plan.fit import Fit
from galley.plan.layout import describe_layout
from galley.platform import Platform
from galley.recipe import Recipe
from galley.recipe.algorithms import Ppo
from galley.report.history import read_histories
from galley.report.page import render_page
from galley.run.checkpoints import Progress, load_checkpoint, save_checkpoint, saved_checkpoints
from galley.run.display import Display
from galley.run.export import export_dtype
from galley.run.folder import RunFolder
from galley.run.job import open_job
from galley.run.trackers import open_trackers
from galley.trainer.adaptation import Adaptation
from galley.trainer.schedule import learning_rate

logger = logging.getLogger(__name__)


def run_training(
    recipe: Recipe, folder: RunFolder, display: Display, here: Platform | None = None
) -> None:
    with ExitStack() as stack:
        job = stack.enter_context(
            open_job(recipe, folder.base_model, here=here, run_folder=folder.path)
        )
        display.say(
            f"Training {recipe.model.describe()} with "
            f"{recipe.algorithm.name.upper()} on {job.workers.fleet.describe()} "
            f"({describe_layout(recipe.trainer, job.workers.size)}), in {folder.path}"
        )
        _announce(job.adaptation, display)
        _warn_of_misfit(job)
        if isinstance(recipe.algorithm, Ppo) and (
            recipe.algorithm.critic_warmup_steps >= recipe.run.steps > 0
        ):
            logger.warning("All of run.steps warm the critic up, so the policy will not change.")
        job.reference_file = folder.reference_file
        algorithm = start_algorithm(job)
        step = _resume(job, folder, display)
        first_step = step + 1 if step else 0
        folder.write_recipe(recipe)
        for journal in (folder.metrics_file, folder.samples_file):
            rewind_journal(journal, first_step)
        trackers = open_trackers(recipe, folder, first_step, stack)

        steps, warned = max(recipe.run.steps, step), False
        for step in range(first_step, steps + 1):
            reports = {"train": _train(job, algorithm, step)} if step else {}
            if job.validation and (step % recipe.validation.every == 0 or step == steps):
                reports["val"] = _validate(algorithm, step)
            if metrics := _record(reports, step, recipe, folder):
                for track in trackers:
                    track(step, metrics)
                display.show_step(step, steps, metrics)
                warned = warned or _warn_of_no_signal(metrics, recipe)
            if (
                step
                and recipe.checkpoint.every
                and (step % recipe.checkpoint.every == 0 or step == steps)
            ):
                progress = Progress(step, job.stream.position, job.stream.dropped)
                save_checkpoint(folder.checkpoints, progress, job.trained, recipe.checkpoint.keep)

        policy = job.trained[POLICY]
        with building(folder.model) as partial:
            policy.export(partial, export_dtype(policy.dtype, steps))
        if folder.metrics_file.exists():
            write_text(folder.report_file, render_page(read_histories([folder.path])))
        folder.mark_exported(steps)


def _announce(adaptation: Adaptation, display: Display) -> None:
    kernels = "; ".join(f"{operation}: {name}" for operation, name in adaptation.kernels.items())
    display.say(f"Kernels: {kernels}")
    for quirk in adaptation.quirks:
        display.say(f"Quirk {quirk.name}: {quirk.reason}")
    for operation, reason in adaptation.slow.items():
        logger.warning("The %s runs on a slow, portable kernel: %s.", operation, reason)


def _warn_of_misfit(job: Job) -> None:
    """Only warnings: the memory is an estimate, and the user may know better."""
    platform, claimed = job.workers.platform, job.recipe.cluster.platforms
    if claimed and platform.name not in claimed:
        logger.warning(
            "The recipe is made for %s, and this is %s.", " and ".join(claimed), platform.name
        )
    device = job.workers.call("measuring memory", Worker.describe_device)[0]
    fit = Fit(job.recipe, job.source.family, job.source.text_config, device.shared_by(job.recipe))
    if fit.problems:
        advice = "".join(f" This would fit: {keys}" for keys in fit.alternatives()[:1])
        logger.warning("Memory may run out: %s.%s", "; ".join(fit.problems), advice)


def _resume(job: Job, folder: RunFolder, display: Display) -> int:
    checkpoints = saved_checkpoints(folder.checkpoints)
    if not checkpoints:
        if folder.model.exists():
            raise InputError(
                f"{folder.path} has finished and kept no checkpoint, so it cannot go on. "
                "Pass --fresh to set it aside and start again."
            )
        if folder.has_begun:
            display.say("The run has no checkpoint, so it starts again from step 0.")
        return 0
    progress = load_checkpoint(checkpoints[max(checkpoints)], job.trained)
    job.stream.skip(progress.data_position)
    job.stream.dropped = progress.dropped_rows
    display.say(f"Resuming after step {progress.step}.")
    return progress.step


def _train(job: Job, algorithm: Algorithm, step: int) -> Report:
    started = time.perf_counter()
    lr = learning_rate(job.recipe.optimizer, step, job.recipe.run.steps)
    report = algorithm.step(step, lr)
    report.metrics.update(
        {
            "train/lr": lr,
            "data/epochs": job.stream.epochs,
            "data/dropped_rows": job.stream.dropped,
            "time/step": time.perf_counter() - started,
            "memory/peak_gib": max(job.workers.call("measuring memory", Worker.peak_memory))
            / 2**30,
        }
    )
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
        records = ({"step": step, "split": split, **asdict(answer)} for answer in answers)
        append_to_journal(folder.samples_file, records)
    if metrics:
        append_to_journal(folder.metrics_file, [{"step": step, **metrics}])
    return metrics


def _warn_of_no_signal(metrics: Metrics, recipe: Recipe) -> bool:
    starved = metrics.get("train/skipped_groups") == 1 and metrics["train/reward"] <= 0
    if starved:
        cut_off = metrics["train/truncated"]
        limit = recipe.rollout.max_new_tokens
        hint = f" {cut_off:.0%} were cut off at rollout.max_new_tokens={limit}."
        logger.warning(
            "No answer beat its group, so this step had nothing to learn from.%s",
            hint if cut_off else "",
        )
    return starved

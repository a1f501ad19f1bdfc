"""The loop over steps, for any algorithm: train, validate, log, save, stop and export."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

from galley.files import flush
from galley.journal import append_to_journal, read_journal, rewind_journal
from galley.ops.report.history import read_histories
from galley.ops.report.saving import write_page
from galley.run.checkpoints import Progress, best_checkpoint
from galley.run.display import Display
from galley.run.export import base_model_keys, export_dtype
from galley.run.folder import RunFolder
from galley.run.profiling import prepare_traces, traced
from galley.run.resources import POLICY, Resources
from galley.run.samples import sample_lines
from galley.run.saving import Saver
from galley.run.step_log import Metrics, StepResult
from galley.run.stopping import Stopping
from galley.run.throughput import Throughput
from galley.run.timeline import Timeline
from galley.run.trackers import open_trackers
from galley.run.written import WrittenFolder
from galley.trainer.schedule import learning_rate

TIE_BREAK = 1e-9
"""The validation loss has this weight beside a reward, so that it only decides between ties."""
BUILT_IN = "built-in"
"""The name under which the recipe's own algorithm runs. A user's may well be called `grpo`."""


@dataclass(frozen=True)
class AlgorithmSteps:
    """An algorithm as the loop sees it: two functions of a step's number."""

    name: str
    train: Callable[[int], StepResult]
    """Makes a step. Steps count from 1."""
    validate: Callable[[int], StepResult]
    """Measures the policy as it is after so many steps."""


class Loop:
    def __init__(
        self, resources: Resources, folder: RunFolder, display: Display, stopping: Stopping
    ) -> None:
        self._resources, self._recipe = resources, resources.inputs.recipe
        self._folder, self._display, self._stopping = folder, display, stopping
        self._throughput = Throughput(resources)

    def run(self, algorithm: AlgorithmSteps, steps_done: int) -> Progress:
        """Runs the steps after `steps_done`. A new run begins with step 0, which only validates."""
        recipe, folder, stopping = self._recipe, self._folder, self._stopping
        first, last = steps_done + 1 if steps_done else 0, max(recipe.run.steps, steps_done)
        for journal in (folder.metrics_file, folder.samples_file, folder.timeline_file):
            rewind_journal(journal, first)
        trained, ranks = self._resources.trained, self._resources.workers.size
        with ExitStack() as stack:
            trackers = open_trackers(recipe, folder, first, stack)
            stack.enter_context(stopping.deferring_signals())
            prepare_traces(folder.profiles, recipe.run.profile, range(first, last + 1))
            saver = Saver(folder.checkpoints, trained, ranks, recipe.checkpoint, stopping.note_save)
            timeline = Timeline(self._resources, folder.timeline_file)
            with saver:
                for step in range(first, last + 1):
                    with stopping.timing_a_step():
                        results = {"train": self._train(algorithm, step)} if step else {}
                        saver.finish_if_written()
                        is_due = step % recipe.validation.every == 0 or step == last
                        if is_due and self._resources.inputs.validation:
                            with timeline.validating():
                                results["val"] = _timed(algorithm.validate, step, "time/validation")
                    if metrics := self._log(results, step):
                        for track in trackers:
                            track(step, metrics)
                        self._display.show_step(step, last, metrics)
                    stops = self._save_if_due(saver, step, last, _validation_score(metrics))
                    if metrics:
                        timeline.end_step(step)
                    if stops:
                        raise stopping.ending(step)
            self._export(last)
            if recipe.checkpoint.keep_best:
                self._name_the_best()
            if stopping.was_signalled:  # whoever asked must not see a next run begin
                raise stopping.ending(last)
        return self._progress(last)

    def _train(self, algorithm: AlgorithmSteps, step: int) -> StepResult:
        recipe, resources = self._recipe, self._resources
        is_traced = step in recipe.run.profile
        self._throughput.begin_step()
        with traced(resources.workers, self._folder.profiles, step) if is_traced else nullcontext():
            result = _timed(algorithm.train, step, "time/step")
        result.metrics.setdefault(
            "train/lr", learning_rate(recipe.optimizer, step, recipe.run.steps)
        )
        result.metrics.update(resources.stream.metrics | self._throughput.of_step(result.metrics))
        return result

    def _log(self, results: dict[str, StepResult], step: int) -> Metrics:
        """Appends to samples.jsonl and metrics.jsonl, and returns all the step's metrics."""
        metrics: Metrics = {}
        tokenizer = self._resources.inputs.tokenizer
        for split, result in results.items():
            metrics |= result.metrics
            lines = sample_lines(result.groups, self._recipe.logging.samples, tokenizer)
            place = {"step": step, "split": split}
            append_to_journal(self._folder.samples_file, (place | line for line in lines))
        if metrics:
            append_to_journal(self._folder.metrics_file, [{"step": step, **metrics}])
        return metrics

    def _save_if_due(self, saver: Saver, step: int, last: int, score: float | None) -> bool:
        """Returns True if the run is to stop early, in which case its checkpoint is in place."""
        stopping, every = self._stopping, self._recipe.checkpoint.every
        is_regular = every is not None and (step % every == 0 or step == last)
        stops = stopping.is_due and step < last
        if saves := step and (stops or is_regular or saver.would_be_best(score)):
            for journal in (self._folder.metrics_file, self._folder.samples_file):
                flush(journal)  # or a power cut could leave steps that are saved and not logged
            saver.save(self._progress(step, score))
        if stops or (saves and stopping.is_due and step < last):
            saver.finish()
            return True
        return False

    def _progress(self, step: int, score: float | None = None) -> Progress:
        stream = self._resources.stream
        return Progress(step, stream.position, stream.dropped, score, stream.bad, stream.in_flight)

    def _export(self, steps: int) -> None:
        folder, policy = self._folder, self._resources.trainers[POLICY]
        if policy.spec.adapter:
            with WrittenFolder(folder.adapter).replacing() as scratch:
                policy.export_adapter(scratch, base_model_keys(self._recipe, folder))
                folder.mark_exported(None)
        with WrittenFolder(folder.model).replacing() as scratch:
            policy.export(scratch, export_dtype(policy.dtype, steps))
            self._resources.inputs.tokenizer.write_chat_settings(scratch, steps)
            folder.mark_exported(None)  # a crash must not leave the old step on the new weights
        if folder.metrics_file.exists():
            write_page(read_histories([folder.path]), folder.report_file)
        folder.mark_exported(steps, self._recipe.run.epochs)

    def _name_the_best(self) -> None:
        if (best := best_checkpoint(self._folder.checkpoints)) and best.score is not None:
            self._display.say(
                f"Step {best.step} is the best that is saved: 'galley export --step {best.step}'."
            )
            first = next(iter(read_journal(self._folder.metrics_file)), {})
            if (start := _validation_score(first)) is not None and start > best.score:
                self._display.say("The starting model's validation was better still.")


def _timed(function: Callable[[int], StepResult], step: int, metric: str) -> StepResult:
    started = time.perf_counter()
    result = function(step)
    result.metrics[metric] = time.perf_counter() - started
    return result


def _validation_score(metrics: Metrics) -> float | None:
    """Returns the number by which checkpoints are ranked. Higher is better."""
    score = metrics.get("val/reward", -metrics.get("val/loss", math.nan))
    if "val/reward" in metrics:  # a reward that only measures may be the same at every step
        score -= TIE_BREAK * metrics.get("val/loss", 0)
    return score if math.isfinite(score) else None

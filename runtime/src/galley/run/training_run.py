"""The life of a run: it claims its folder, starts and resumes its workers, and restarts them."""

import logging
import math
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from galley.errors import InputError, WorkerLost
from galley.journal import read_journal
from galley.plan.peft_folder import TENSOR_FILE
from galley.plan.summary import describe_unsharded
from galley.platform import Platform
from galley.recipe import Recipe
from galley.run.announce import announce
from galley.run.checkpoints import Progress, load_newest, saved_checkpoints
from galley.run.display import Display
from galley.run.folder import RunFolder
from galley.run.inputs import open_inputs
from galley.run.loop import BUILT_IN, AlgorithmSteps, Loop
from galley.run.pruning import remove_unfinished
from galley.run.python_inputs import PythonInputs
from galley.run.reference import precompute_reference
from galley.run.resources import (
    POLICY,
    Resources,
    fit_on,
    is_planned,
    open_resources,
    open_workers,
    training_specs,
)
from galley.run.stopping import Stopping
from galley.run.trackers import check_trackers
from galley.run.trained import model_damage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    model_dir: Path
    """The trained model, in Hugging Face format."""
    metrics: list[dict[str, float]]
    """The lines of metrics.jsonl."""
    adapter_dir: Path | None = None
    """Under LoRA, the adapter alone, in PEFT's format."""


class TrainingRun:
    def __init__(
        self,
        recipe: Recipe,
        objects: PythonInputs,
        models: Collection[str] = (),
        *,
        fresh: bool = False,
        rehearse_on: Platform | None = None,
    ) -> None:
        """Claims the run folder. A rehearsal stays on this host, and prints no summary."""
        self._recipe, self._objects = objects.apply(recipe), objects
        self._models, self._rehearse_on = {*recipe.algorithm.needs.models, *models}, rehearse_on
        check_trackers(recipe)
        self._claim, self._started = ExitStack(), ExitStack()
        self._folder = self._claim.enter_context(RunFolder.claim(self._recipe, fresh=fresh))
        self._resources: Resources | None = None
        self._is_closed, self._next_policy_version = False, 0
        self.progress = Progress()
        """Where the run stood when its workers started, or when its last step ended."""

    @property
    def recipe(self) -> Recipe:
        return self._resources.inputs.recipe if self._resources else self._recipe

    @property
    def resources(self) -> Resources:
        """The workers and the models. They start when they are first asked for."""
        return self._resources or self._start(Display(), None)

    def train(self, algorithm: AlgorithmSteps) -> TrainResult:
        """Runs the steps that are left, and exports the model."""
        self._refuse_if_closed()
        recipe, folder = self._recipe, self._folder
        stopping = Stopping(recipe.run.max_minutes)
        folder.claim_for(None if algorithm.name == BUILT_IN else algorithm.name)
        with Display() as display:
            if folder.has_finished(recipe) and _has_whole_model(folder, recipe):
                done, key = folder.record.exported_step, "epochs" if recipe.run.epochs else "steps"
                display.say(
                    f"{folder.path} finished at step {done}. A larger run.{key} continues it."
                )
            else:
                self._train_with_restarts(algorithm, display, stopping)
            if not self._rehearse_on:
                display.show_summary(folder, recipe.model_dump(mode="json"))
        adapter = folder.adapter if recipe.lora.is_set else None
        return TrainResult(folder.path, folder.model, read_journal(folder.metrics_file), adapter)

    def close(self) -> None:
        self._is_closed = True
        with self._claim:
            self._stop()

    def _train_with_restarts(
        self, algorithm: AlgorithmSteps, display: Display, stopping: Stopping
    ) -> None:
        allowed = self._recipe.run.max_restarts
        for attempt in range(allowed + 1):
            try:
                resources = self._rewind() if self._resources else self._start(display, algorithm)
                loop = Loop(resources, self._folder, display, stopping)
                self._folder.write_recipe(self._recipe)
                if not self._rehearse_on:  # its small random model has faults of its own
                    display.watch_for_faults(self._recipe.model_dump(mode="json"), self._steps_done)
                self.progress = loop.run(algorithm, self.progress.step)
                return
            except BaseException as error:
                self._stop()  # the models may be in mid-step, so only a checkpoint can be trusted
                if not isinstance(error, WorkerLost) or attempt == allowed or stopping.is_due:
                    raise
                logger.warning("%s Restart %d of %d.", error, attempt + 1, allowed)

    def _start(self, display: Display, algorithm: AlgorithmSteps | None) -> Resources:
        self._refuse_if_closed()
        folder, name = self._folder, algorithm.name if algorithm else None
        with ExitStack() as stack:
            opening = open_inputs(self._recipe, folder.base_model, folder, self._objects)
            inputs = stack.enter_context(opening)
            starting = open_workers(inputs, self._rehearse_on, folder.path)
            workers, adaptation = stack.enter_context(starting)
            fit = fit_on(workers, inputs.recipe, inputs.source, inputs.teacher)
            announce(inputs, workers, adaptation, fit, name, folder, display)
            specs = training_specs(inputs, self._models, fit)
            if kept := describe_unsharded(specs[POLICY].unsharded.names):
                display.say(f"FSDP2: {kept}")
            stays = bool(fit.resident_sampler) and is_planned(inputs.recipe, self._models)
            if stays:
                display.say("Sampler: it keeps its memory while the trainers work")
            loading = open_resources(
                inputs, workers, specs, adaptation.quirks, sampler_is_resident=stays
            )
            resources = stack.enter_context(loading)
            if self._recipe.algorithm.needs.precomputed_reference:
                precompute_reference(resources, folder)
            self.progress = _load_checkpoint(resources, folder, display)
            self._resources, self._started = resources, stack.pop_all()
        if resources.rollouts:
            resources.rollouts.sync.version = max(self.progress.step, self._next_policy_version)
        return self._rewind()

    def _rewind(self) -> Resources:
        """Sets the data and the rewards' floor to where they stood after the last step."""
        resources, progress = self.resources, self.progress
        if resources.rollouts:
            resources.rollouts.buffer.clear()
        resources.stream.seek(progress.data_position, progress.rows_in_flight)
        resources.stream.dropped, resources.stream.bad = progress.dropped_rows, progress.bad_rows
        floors = (metrics.get("train/lowest_reward", math.inf) for metrics in self._steps_done)
        resources.inputs.scorer.lowest_reward = min(floors, default=math.inf)
        return resources

    @property
    def _steps_done(self) -> list[dict[str, float]]:
        """The metrics of the steps that will not run again."""
        logged = read_journal(self._folder.metrics_file)
        return [metrics for metrics in logged if metrics["step"] <= self.progress.step]

    def _stop(self) -> None:
        if self._resources and self._resources.rollouts:  # samples may be kept over a restart
            self._next_policy_version = self._resources.rollouts.sync.version + 1
        self._resources = None
        self._started.close()

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise InputError("This session is closed. Make a new galley.Session.")


def _load_checkpoint(resources: Resources, folder: RunFolder, display: Display) -> Progress:
    remove_unfinished(folder.checkpoints)
    if progress := load_newest(folder.checkpoints, resources.workers, resources.trained):
        if (finished := folder.record.exported_step or 0) > progress.step:
            logger.warning("The steps up to %d have no checkpoint, so they run again.", finished)
        display.say(f"Resuming after step {progress.step}.")
        return progress
    if folder.record.exported_step is not None and folder.model.exists():
        raise InputError(
            f"{folder.path} has finished and kept no checkpoint, so it cannot go on. "
            "Pass --fresh to set it aside and start again."
        )
    if folder.has_begun:
        display.say("The run has no checkpoint, so it starts again from step 0.")
    return Progress()


def _has_whole_model(folder: RunFolder, recipe: Recipe) -> bool:
    lacks_adapter = recipe.lora.is_set and not (folder.adapter / TENSOR_FILE).is_file()
    if not folder.model.is_dir() or (lacks_adapter and saved_checkpoints(folder.checkpoints)):
        return False
    if damage := model_damage(folder):
        logger.warning("The model has to be exported again: %s.", damage)
    return damage is None

"""Runs a recipe's validation without training, which is what `galley eval` does."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from galley.algorithms.registry import BUILTINS
from galley.errors import InputError
from galley.files import building
from galley.model.source import SourceModel
from galley.ops.evaluation import Evaluation, SetSettings, write_evaluation
from galley.recipe import Recipe
from galley.recipe.hub_names import PYTHON_TABLES
from galley.recipe.model import Lora
from galley.run.checkpoints import saved_checkpoints
from galley.run.export import export_run
from galley.run.folder import RunFolder, with_recorded_commits
from galley.run.inputs import Inputs, open_inputs
from galley.run.resources import (
    POLICY,
    REFERENCE,
    open_resources,
    open_workers,
    teacher_specs,
    trainer_spec,
)
from galley.run.samples import sample_lines
from galley.run.step_log import Metrics, StepResult
from galley.run.trained import with_trained_template
from galley.run.validation import rows_by_set
from galley.session import AttachedSession

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelChoice:
    """Says which model to evaluate in place of the default one."""

    step: int | None = None
    """A step of the run that has a checkpoint. Step 0 is the starting model."""
    is_other_model: bool = False
    """True if the recipe's `model.path` is to be evaluated as it is, and not what a run made."""
    adapter: str | None = None

    def step_of(self, run: RunFolder | None) -> int:
        """Returns the step of the run to evaluate, or 0 for a model that it did not train."""
        is_of_run = run and not (self.is_other_model or self.adapter)
        if self.step is not None and not is_of_run:
            raise InputError(
                "--step picks a checkpoint of a run, so it needs a run folder in place of the "
                "recipe, and neither --model nor --adapter."
            )
        if not (run and is_of_run):
            return 0
        if self.step is not None:
            return self.step
        if run.record.exported_step is not None and run.model.is_dir():
            return run.record.exported_step
        if not (saved := saved_checkpoints(run.checkpoints)):
            raise InputError(
                f"{run.path} has no model/ yet, and no checkpoint. --step 0 evaluates its starting "
                "model."
            )
        return max(saved)

    def apply(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with the chosen adapter, or with none on another model."""
        if not (self.is_other_model or self.adapter):
            return recipe
        if recipe.algorithm.needs.precomputed_reference:
            raise InputError(
                f"{recipe.algorithm.name} validates a model against the one that it started from, "
                "and --model and --adapter name none. Add algorithm.name=grpo to judge its answers."
            )
        return recipe.model_copy(update={"lora": Lora(path=self.adapter)})


DEFAULT_CHOICE = ModelChoice()


def evaluate_recipe(
    recipe: Recipe,
    run: RunFolder | None = None,
    choice: ModelChoice = DEFAULT_CHOICE,
    out: Path | None = None,
) -> Metrics:
    """Returns the metrics of the recipe's starting model, or of the one that `run` trained.

    With `out`, it also writes them and every answer to that new folder.
    """
    step, as_given = choice.step_of(run), choice.apply(recipe)
    if run:
        _warn_of_trained_rows(recipe, run)
    recipe = choice.apply(run.as_started(recipe) if run else with_recorded_commits(recipe))
    recipe = recipe.with_keys("rollout", max_staleness=0, keep_stale_cache=False)
    with ExitStack() as stack:
        recipe = stack.enter_context(with_trained_template(recipe, run)) if run else recipe
        results = stack.enter_context(building(out)) if out else None
        # Every node must read the models there, and the results' filesystem is likelier shared.
        scratch = Path(stack.enter_context(TemporaryDirectory(dir=results))).resolve()
        has_base = run and run.base_model.exists() and not choice.is_other_model
        base = run.base_model if run and has_base else scratch / "base"
        opening = open_inputs(recipe, base, with_training=_reads_training_rows(recipe))
        inputs = stack.enter_context(opening)
        if not inputs.validation:
            raise InputError("There are no rows to evaluate on. Set data.validation.")
        result = _validate(inputs, _trained_model(run, step, scratch) if run else None, step)
        metrics = result.metrics | {"val/rows": len(inputs.validation)}
        if results:
            model = f"{run.path}, after step {step}" if run and step else _describe(as_given)
            keys = as_given.model_dump(mode="json")
            evaluation = Evaluation(model, step, _set_settings(inputs), metrics, keys)
            lines = sample_lines(result.groups, "all", inputs.tokenizer)
            write_evaluation(results, evaluation, lines)
        return metrics


def _reads_training_rows(recipe: Recipe) -> bool:
    """Returns False if the training rows came from Python, and no holdout needs them.

    Otherwise they are read, to find validation rows that were trained on.
    """
    names = {name for source in recipe.data.sources for name in source.names}
    return recipe.data.has_holdout or names.isdisjoint(PYTHON_TABLES)


def _trained_model(run: RunFolder, step: int, scratch: Path) -> SourceModel | None:
    if not step:
        return None
    if step == run.record.exported_step and run.model.is_dir():
        return SourceModel.open(str(run.model))
    export_run(run.path, scratch / "model", step, "auto")
    return SourceModel.open(str(scratch / "model"))


def _validate(inputs: Inputs, trained: SourceModel | None, step: int) -> StepResult:
    recipe = inputs.recipe
    starting = trainer_spec(recipe, inputs.source, inputs.adapter, frozen=True)
    specs = {POLICY: starting} | teacher_specs(inputs)
    if trained:
        specs[POLICY] = trainer_spec(recipe, trained, frozen=True)
        if recipe.algorithm.needs.precomputed_reference:
            specs[REFERENCE] = starting
    with (
        open_workers(inputs) as (workers, adaptation),
        open_resources(inputs, workers, specs, adaptation.quirks) as resources,
    ):
        # The starting model is its own reference.
        resources.trainers.setdefault(REFERENCE, resources.trainers[POLICY])
        validate = BUILTINS[recipe.algorithm.name].validate
        return AttachedSession(resources).perform(validate, "val", step)


def _warn_of_trained_rows(recipe: Recipe, run: RunFolder) -> None:
    """Warns if the holdout is larger than the one that the run kept out of its training."""
    stored = run.read_recipe()
    is_from_files = not all(source.is_task for source in recipe.data.sources)
    has_same_data = stored.data.sources == recipe.data.sources
    if is_from_files and has_same_data and _holdout_rows(recipe) > (kept := _holdout_rows(stored)):
        logger.warning(
            "The run held out at most %d rows, so a larger holdout has rows that it trained on.",
            kept,
        )


def _holdout_rows(recipe: Recipe) -> int:
    sets = recipe.for_validation.items()
    return sum(keys.validation.rows for name, keys in sets if not recipe.data.sources_of_set(name))


def _describe(recipe: Recipe) -> str:
    adapter = f" with the adapter {recipe.lora.path}" if recipe.lora.path else ""
    return recipe.model.describe() + adapter


def _set_settings(inputs: Inputs) -> list[SetSettings]:
    """Describes how each set was sampled and scored. SFT and DPO sample none."""
    recipes = inputs.recipe.for_validation
    sets = rows_by_set(inputs.validation) if inputs.recipe.algorithm.needs.rollouts else {}
    return [SetSettings.of(name, len(rows), recipes[name]) for name, rows in sets.items()]

"""Runs a recipe's validation without training, which is what `galley eval` does."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from galley.algorithms.registry import BUILTINS
from galley.errors import InputError
from galley.model.source import SourceModel
from galley.recipe import Recipe
from galley.run.folder import RunFolder, with_recorded_commits
from galley.run.inputs import open_inputs
from galley.run.resources import (
    POLICY,
    REFERENCE,
    open_resources,
    open_workers,
    teacher_specs,
    trainer_spec,
)
from galley.run.step_log import Metrics
from galley.run.trained import with_trained_template
from galley.session import AttachedSession


def evaluate_recipe(recipe: Recipe, run: RunFolder | None = None) -> Metrics:
    """Returns the metrics of the recipe's starting model, or of the one that `run` trained."""
    recipe = run.as_started(recipe) if run else with_recorded_commits(recipe)
    with ExitStack() as stack:
        recipe = stack.enter_context(with_trained_template(recipe, run)) if run else recipe
        scratch = stack.enter_context(TemporaryDirectory())
        base = run.base_model if run and run.base_model.exists() else Path(scratch, "base")
        inputs = stack.enter_context(open_inputs(recipe, base))
        if not inputs.validation:
            raise InputError("There are no rows to evaluate on. Set data.validation.")
        starting = trainer_spec(recipe, inputs.source, inputs.adapter, frozen=True)
        specs = {POLICY: starting} | teacher_specs(inputs)
        if run:
            specs[POLICY] = trainer_spec(recipe, SourceModel.open(str(run.model)), frozen=True)
            if recipe.algorithm.needs.precomputed_reference:
                specs[REFERENCE] = starting
        workers, adaptation = stack.enter_context(open_workers(inputs))
        resources = stack.enter_context(open_resources(inputs, workers, specs, adaptation.quirks))
        # The starting model is its own reference.
        resources.trainers.setdefault(REFERENCE, resources.trainers[POLICY])
        validate = BUILTINS[recipe.algorithm.name].validate
        result = AttachedSession(resources).perform(validate, "val", 0)
        return result.metrics | {"val/rows": len(inputs.validation)}

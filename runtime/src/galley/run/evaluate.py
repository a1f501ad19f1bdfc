"""Validation without training."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from galley.algorithms.base import Metrics
from galley.algorithms.choice import start_algorithm
from galley.errors import InputError
from galley.model.source import SourceModel
from galley.recipe import Recipe
from galley.run.folder import RunFolder, with_recorded_commits
from galley.run.job import open_job
from galley.run.trained import with_trained_template


def evaluate_recipe(recipe: Recipe, run: RunFolder | None = None) -> Metrics:
    """Of the recipe's starting model, or of the model that `run` trained from it."""
    recipe = run.pins.apply(recipe) if run else with_recorded_commits(recipe)
    as_trained = with_trained_template(recipe, run) if run else nullcontext(recipe)
    with as_trained as recipe, TemporaryDirectory() as scratch:
        base = run.base_model if run and run.base_model.exists() else Path(scratch, "base")
        with open_job(recipe, base) as job:
            if not job.validation:
                raise InputError("There are no rows to evaluate on. Set data.validation.")
            trained = SourceModel.open(str(run.model)) if run else None
            algorithm = start_algorithm(replace(job, learns=False, trained_model=trained))
            return algorithm.validate(0).metrics | {"val/rows": len(job.validation)}

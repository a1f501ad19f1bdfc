"""Validation without training."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from galley.algorithms.base import Metrics
from galley.algorithms.grpo import Grpo
from galley.errors import InputError
from galley.recipe import Recipe
from galley.run.job import open_job


def evaluate_recipe(recipe: Recipe) -> Metrics:
    with TemporaryDirectory() as scratch, open_job(recipe, Path(scratch, "base")) as job:
        if not job.validation:
            raise InputError("There are no rows to evaluate on. Set data.validation.")
        metrics = Grpo(replace(job, learns=False)).validate(0).metrics
        return metrics | {"val/rows": len(job.validation)}

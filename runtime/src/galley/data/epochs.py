"""Turns `run.epochs` into a number of steps, once the size of the data is known."""

import math
from collections.abc import Sequence

from galley.data.prompts import PromptSet
from galley.recipe import Recipe


def with_steps(recipe: Recipe, train: Sequence[PromptSet]) -> Recipe:
    """Returns the recipe with `run.steps` set to the fewest steps that cover `run.epochs`.

    An epoch draws as many rows as the sources hold together. Rows that are skipped fill no step.
    """
    if recipe.run.epochs is None or not train:
        return recipe
    weights = sum(part.source.weight for part in train)
    usable = sum(part.source.weight * _usable_share(part) for part in train) / weights
    rows = recipe.run.epochs * sum(map(len, train)) * usable
    steps = max(1, math.ceil(round(rows / recipe.rows_per_step, 6)))
    return recipe.with_keys("run", steps=steps)


def _usable_share(part: PromptSet) -> float:
    """Returns the share of rows that are trained on: exact for small data, else estimated."""
    sample = part.sample()
    skipped = sum(
        bool(row.problem) or not row.fits or row.prompt_hash in part.withheld for row in sample
    )
    if len(sample) == len(part):
        return 1 - skipped / len(part)
    # Two standard errors fewer, so that a pass is overrun and not cut short.
    return 1 - max(0, skipped - 2 * math.sqrt(skipped)) / len(sample)

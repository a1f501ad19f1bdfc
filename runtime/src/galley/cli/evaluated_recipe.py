"""Finds the recipe and the run that the arguments of `galley eval` stand for."""

from collections.abc import Sequence
from pathlib import Path

import typer

from galley.cli.arguments import recipe_from
from galley.errors import InputError
from galley.recipe import Recipe
from galley.recipe.hub_names import HOLDOUT, PYTHON_TABLES
from galley.recipe.limits import check_limits
from galley.recipe.loading import validate
from galley.recipe.overlays import COMMAND_LINE, Overlay, parse_overrides
from galley.recipe.paths import absolute_paths
from galley.recipe.stored import StoredRecipe
from galley.run.folder import RunFolder

# These keys of `rollout` have a counterpart in `validation`.
COUNTERPARTS = {"samples_per_prompt": "samples"} | {k: k for k in ("temperature", "top_k", "top_p")}


def evaluated_recipe(
    arguments: Sequence[str], family: str | None, model: str | None
) -> tuple[Recipe, RunFolder | None]:
    named = arguments[0] if arguments and "=" not in arguments[0] else None
    run = RunFolder(Path(arguments[0])) if arguments else None
    if run and run.exists:
        overrides = list(arguments[1:])
        stored = StoredRecipe.read(run.path)
        for old in absolute_paths(stored.tree):
            if (new := stored.locate(old)) != old:
                typer.echo(f"The run has moved, so {new} stands for {old}.", err=True)
        recipe = recipe_from([str(run.recipe_file), *overrides], family)
        return _with_rollout_sampling(recipe, overrides), run
    if named and Path(named, "config.json").is_file():
        raise InputError(f"{named} is a model, not a recipe or a run. Write --model {named}.")
    overrides = list(arguments[1:] if named else arguments)
    recipe = recipe_from([*arguments], family) if named or family else _bare(overrides, model)
    return _with_rollout_sampling(recipe, overrides), None


def _bare(overrides: Sequence[str], model: str | None) -> Recipe:
    """Returns a recipe that has only a model and validation data."""
    given = parse_overrides(overrides)
    if not ((model or given.sets("model.path")) and given.sets("data.validation")):
        raise InputError(
            "Name a recipe or a run folder, or else both --model and data.validation=FILE."
        )
    # Training rows from Python are those that an evaluation goes without.
    tree = {"data": {"train": PYTHON_TABLES[0]}} | ({"model": {"path": model}} if model else {})
    check_limits(recipe := validate([Overlay(COMMAND_LINE, tree), given], COMMAND_LINE))
    if recipe.data.has_holdout and not given.sets("data.train"):
        raise InputError(f"A {HOLDOUT} is taken from data.train, which is not set.")
    return recipe


def _with_rollout_sampling(recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    """Has validation follow the sampling keys of `rollout` that the command line gives.

    Nothing else is sampled here, so they would otherwise be dropped.
    """
    given = parse_overrides(overrides)
    keys = [key for key in COUNTERPARTS if given.sets(f"rollout.{key}")]
    keys = [key for key in keys if not given.sets(f"validation.{COUNTERPARTS[key]}")]
    if not (keys and recipe.data.validation):
        return recipe
    for key in keys:
        typer.echo(f"rollout.{key} is taken as validation.{COUNTERPARTS[key]}.", err=True)
    changes = {COUNTERPARTS[key]: getattr(recipe.rollout, key) for key in keys}
    if recipe.validation.temperature is None:
        changes["temperature"] = recipe.rollout.temperature
    overlays = [Overlay(COMMAND_LINE, recipe.model_dump(mode="json"))]
    return validate([*overlays, Overlay(COMMAND_LINE, {"validation": changes})], COMMAND_LINE)

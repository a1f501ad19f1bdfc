"""Finds the recipe and the run that the arguments of `galley eval` stand for."""

import json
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
    arguments: Sequence[str], family: str | None, model: str | None, adapter: str | None
) -> tuple[Recipe, RunFolder | None]:
    run = RunFolder(Path(arguments[0])) if arguments else None
    run = run if run and run.exists else None
    is_named = run or (arguments and "=" not in arguments[0])
    named, overrides = ([arguments[0]], [*arguments[1:]]) if is_named else ([], [*arguments])
    given = parse_overrides(overrides)
    if (model and given.sets("model.path")) or ((model or adapter) and given.sets("lora")):
        raise InputError("--model and --adapter take the place of model.path and of the lora keys.")
    if model:
        overrides.append(f"model.path={json.dumps(model, ensure_ascii=False)}")
    if run:
        _explain_run(run, given)
        named = [str(run.recipe_file)]
    elif named and Path(named[0], "config.json").is_file():
        raise InputError(f"{named[0]} is a model, not a recipe or a run. Write --model {named[0]}.")
    recipe = (
        recipe_from(named + overrides, family)
        if named or family
        else _recipe_from_overrides(overrides)
    )
    for name, keys in recipe.data.named_sets.items():
        for key in ("samples", "rows"):
            own = f"data.validation.{name}.{key}"
            if given.sets(f"validation.{key}") and getattr(keys, key) and not given.sets(own):
                typer.echo(f"The set {name} keeps its own {own}={getattr(keys, key)}.", err=True)
    return _with_rollout_sampling(recipe, given), run


def _explain_run(run: RunFolder, given: Overlay) -> None:
    stored = StoredRecipe.read(run.path)
    for old in absolute_paths(stored.tree):
        if (new := stored.locate(old)) != old:
            typer.echo(f"The run has moved, so {new} stands for {old}.", err=True)
    for key, flag in (("model.path", "--model"), ("lora.path", "--adapter")):
        if given.sets(key):
            typer.echo(
                f"Warning: {key} only says where this run started from. To evaluate that in place "
                f"of the run's own weights, use {flag}.",
                err=True,
            )


def _recipe_from_overrides(overrides: Sequence[str]) -> Recipe:
    """Returns a recipe that has only a model and validation data."""
    given = parse_overrides(overrides)
    if not (given.sets("model.path") and given.sets("data.validation")):
        raise InputError(
            "Name a recipe or a run folder, or else both --model and data.validation=FILE."
        )
    # A recipe needs training rows, and an evaluation goes without those that are from Python.
    unread = Overlay(COMMAND_LINE, {"data": {"train": PYTHON_TABLES[0]}})
    check_limits(recipe := validate([unread, given], COMMAND_LINE))
    if recipe.data.has_holdout and not given.sets("data.train"):
        raise InputError(f"A {HOLDOUT} is taken from data.train, which is not set.")
    return recipe


def _with_rollout_sampling(recipe: Recipe, given: Overlay) -> Recipe:
    """Has validation follow the sampling keys of `rollout` that the command line gives.

    Nothing else is sampled here, so they would otherwise be dropped.
    """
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

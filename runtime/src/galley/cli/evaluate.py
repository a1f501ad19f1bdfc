import json
import math
from pathlib import Path
from typing import Annotated

import typer

from galley.cli.arguments import FamilyOption, RecipeArguments, recipe_from
from galley.errors import InputError


def evaluate(
    arguments: RecipeArguments = None,
    family: FamilyOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Validate a recipe's model, or, given a run folder as RECIPE, the model that it trained."""
    from galley.recipe.paths import absolute_paths
    from galley.recipe.stored import StoredRecipe
    from galley.run.folder import RunFolder

    run = None
    if arguments and (named := RunFolder(Path(arguments[0]))).exists:
        run = named
        if run.record.exported_step is None or not run.model.is_dir():
            raise InputError(f"{run.path} has no model/ yet. 'galley export' writes a checkpoint.")
        stored = StoredRecipe.read(run.path)
        for old in absolute_paths(stored.tree):
            if (new := stored.locate(old)) != old:
                typer.echo(f"The run has moved, so {new} stands for {old}.", err=True)
        arguments = [str(run.recipe_file), *arguments[1:]]
    recipe = recipe_from(arguments, family)
    from galley.ops.evaluate import evaluate_recipe

    metrics = evaluate_recipe(recipe, run)
    if as_json:
        typer.echo(json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()}))
        return
    typer.echo(
        f"{run.model}, after step {run.record.exported_step}" if run else recipe.model.describe()
    )
    for name, value in metrics.items():
        typer.echo(f"  {name:24}{value:.4g}")

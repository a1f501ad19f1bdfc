from typing import Annotated

import typer

from galley.cli.arguments import FamilyOption, RecipeArguments, recipe_from


def train(
    arguments: RecipeArguments = None,
    family: FamilyOption = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Rename an existing run folder, and start anew.")
    ] = False,
    rehearse: Annotated[
        bool,
        typer.Option("--rehearse", help="Run the layout briefly on the CPU, with a small model."),
    ] = False,
) -> None:
    """Run a recipe, or resume its run."""
    from galley import api

    recipe = recipe_from(arguments, family)
    if rehearse:
        from galley.ops.verify import rehearsal

        rehearsal.rehearse(recipe)
    else:
        try:
            api.train(recipe, fresh=fresh)
        except KeyboardInterrupt:
            typer.echo("Interrupted. The same command goes on from the last checkpoint.", err=True)
            raise

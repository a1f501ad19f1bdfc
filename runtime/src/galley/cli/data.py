from typing import Annotated

import typer

from galley.cli.arguments import FamilyOption, RecipeArguments, recipe_from


def data(
    arguments: RecipeArguments = None,
    family: FamilyOption = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows of each source to print.")] = 3,
) -> None:
    """Print rows as the model sees them, with the trained tokens in [[ ]]."""
    from galley.cli.preview import preview_rows

    for block in preview_rows(recipe_from(arguments, family), rows):
        typer.echo(block)

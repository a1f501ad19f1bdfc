from typing import Annotated

import typer

from galley import api
from galley.cli.arguments import FamilyOption, RecipeArguments, recipe_from


def train(
    arguments: RecipeArguments = None,
    family: FamilyOption = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Rename an existing run folder, and start anew.")
    ] = False,
) -> None:
    """Run a recipe, or resume its run."""
    api.train(recipe_from(arguments, family), fresh=fresh)

import json
import shutil
from typing import Annotated

import typer

from galley.cli.arguments import RecipeArguments, SuitesOption, recipe_from, report_problems
from galley.files import replacing_file

app = typer.Typer(no_args_is_help=True, help="Look at recipes, and keep them tidy.")


@app.command("list")
def list_recipes() -> None:
    """List the installed recipes, each with the comment on its first line."""
    from galley.family.discovery import shipped_recipes, summary_of

    recipes = shipped_recipes()
    width = max(map(len, recipes), default=0)
    for name, path in recipes.items():
        typer.echo(f"{name:{width}}  {summary_of(path)}".rstrip())


@app.command()
def show(arguments: RecipeArguments = None) -> None:
    """Print every value of a recipe, with the file that set it."""
    from galley.family.discovery import shipped_recipes
    from galley.recipe.files import find_recipe
    from galley.recipe.overlays import file_overlays, leaves, origin_of, parse_overrides

    recipe = recipe_from(arguments, None)
    name, *overrides = arguments or []
    overlays = [*file_overlays(find_recipe(name)), parse_overrides(overrides)]
    names = {str(path.resolve()): shipped for shipped, path in shipped_recipes().items()}
    for key, value in leaves(recipe.model_dump(mode="json")):
        origin = origin_of(key, overlays) or "default"
        typer.echo(
            f"{f'{key}: {json.dumps(value, ensure_ascii=False)}':60} # {names.get(origin, origin)}"
        )


@app.command()
def minimize(
    recipes: Annotated[list[str], typer.Argument(help="YAML files, or installed recipes.")],
    check: Annotated[bool, typer.Option("--check", help="Only report, and exit with 1.")] = False,
) -> None:
    """Drop the keys that repeat a recipe's parent. Comments stay."""
    from galley.recipe import minimize as minimizing
    from galley.recipe.files import find_recipe

    problems = []
    for path in [find_recipe(recipe) for recipe in recipes]:
        text, dropped = minimizing.minimize(path)
        if dropped and check:
            problems.append(f"{path} repeats its parent in {', '.join(dropped)}.")
        elif dropped:
            with replacing_file(path) as scratch:
                scratch.write_text(text, encoding="utf-8")
                shutil.copymode(path, scratch)
            typer.echo(f"{path}: dropped {', '.join(dropped)}.")
    report_problems(problems)


@app.command()
def check(suites: SuitesOption = None) -> None:
    """Check that the installed recipes agree with their names, nightly drivers and guides."""
    from galley.family.discovery import shipped_recipes
    from galley.ops.nightly.consistency import recipe_problems

    report_problems(recipe_problems(suites), f"{len(shipped_recipes())} recipes are in order.")

import typer

from galley.recipe.files import shipped_recipes

app = typer.Typer(no_args_is_help=True, help="Look at the installed recipes.")


@app.command("list")
def list_recipes() -> None:
    """Each installed recipe, with the comment on its first line."""
    recipes = shipped_recipes()
    width = max(map(len, recipes), default=0)
    for name, path in recipes.items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        summary = first_line.removeprefix("#").strip() if first_line.startswith("#") else ""
        typer.echo(f"{name:{width}}  {summary}".rstrip())

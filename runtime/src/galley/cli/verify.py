import typer

from galley.cli.arguments import FamilyOption, RecipeArguments, recipe_from


def verify(arguments: RecipeArguments = None, family: FamilyOption = None) -> None:
    """Compare one batch in the recipe's layout with plain transformers, on a trimmed model."""
    recipe = recipe_from(arguments, family)
    from galley.ops.verify import comparison

    verdict = comparison.verify(recipe)
    typer.echo(f"{verdict.setting}\n\n{'':29}{'error':>9}{'limit':>9}")
    for check in verdict.checks:
        result = "ok" if check.passed else "FAILED"
        typer.echo(
            f"{check.name:29}{check.error:9.1e}{check.limit:9.1e}  {result:8}{check.where}".rstrip()
        )
    typer.echo("\nKernels:")
    for operation, kernel in verdict.kernels.items():
        typer.echo(f"  {operation:18}{kernel}")
    if not verdict.passed:
        raise typer.Exit(1)

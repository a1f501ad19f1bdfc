import json
from typing import Annotated

import typer

from galley.cli.arguments import FamilyOption, RecipeArguments, recipe_from
from galley.errors import InputError
from galley.hardware import HARDWARE, hardware_named, usual_hardware


def plan(
    arguments: RecipeArguments = None,
    family: FamilyOption = None,
    hardware: Annotated[
        str | None,
        typer.Option(
            help=f"{', '.join(HARDWARE)}; by default the device at hand, or the recipe's."
        ),
    ] = None,
    data: Annotated[bool, typer.Option("--data", help="Also read and score the rows.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check a recipe's layout, and estimate its memory."""
    from galley.plan.summary import as_text, summarise
    from galley.run.at_hand import device_named, fit_of, this_host

    recipe, host = recipe_from(arguments, family), this_host()
    claimed = recipe.cluster.platforms
    if not hardware and claimed and host.platform not in claimed:
        hardware = usual_hardware(claimed, recipe.cluster.devices_per_node)
    if hardware and recipe.cluster.devices_per_node > (
        most := hardware_named(hardware).devices_per_node
    ):
        raise InputError(f"cluster.devices_per_node is above the {most} of a node of {hardware}.")
    device = device_named(hardware.lower()) if hardware else host.device
    assert device is not None
    summary = summarise(fit_of(recipe, device))
    if not as_json:
        typer.echo(as_text(summary))
    if data:
        from galley.run.survey import survey_data

        summary["data"] = survey_data(recipe)
    if as_json:
        typer.echo(json.dumps(summary))
    for name, found in () if as_json else summary.get("data", {}).items():
        details = (
            ", ".join(f"{k} {v}" for k, v in found.items()) if isinstance(found, dict) else found
        )
        typer.echo(f"{name:38}{details}")
    if not summary["fits"]:
        raise typer.Exit(1)

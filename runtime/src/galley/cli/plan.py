import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from galley.cli.arguments import FamilyOption, RecipeArguments, recipe_from
from galley.errors import InputError
from galley.hardware import HARDWARE, hardware_named, usual_hardware

if TYPE_CHECKING:
    from galley.recipe import Recipe


def plan(
    arguments: RecipeArguments = None,
    family: FamilyOption = None,
    hardware: Annotated[
        str | None,
        typer.Option(
            help=f"{', '.join(HARDWARE)}; by default this host's device, or the recipe's."
        ),
    ] = None,
    memory_gib: Annotated[
        float | None, typer.Option(min=1, help="The memory of one device, if it has another size.")
    ] = None,
    data: Annotated[bool, typer.Option("--data", help="Also read and score the rows.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check a recipe's layout, and estimate its memory."""
    from galley.plan.summary import as_text, summarise
    from galley.run.available_hardware import device_named, fit_of, this_host

    recipe, host = recipe_from(arguments, family), this_host()
    claimed = recipe.cluster.platforms
    is_for_other_hardware = (
        host.platform not in claimed
        if claimed
        else host.platform == "cpu" and _needs_devices(recipe)
    )
    if not hardware and is_for_other_hardware:
        hardware = usual_hardware(claimed, recipe.cluster.devices_per_node)
    if hardware and recipe.cluster.devices_per_node > (
        most := hardware_named(hardware).devices_per_node
    ):
        raise InputError(f"cluster.devices_per_node is above the {most} of a node of {hardware}.")
    device = device_named(hardware.lower()) if hardware else host.device
    assert device is not None
    if memory_gib:
        device = replace(device, name="a device", memory_bytes=memory_gib * 2**30, is_host=False)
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
    if not summary["fits"] or (data and summary["data"]["bad rows"]["count"]):
        raise typer.Exit(1)


def _needs_devices(recipe: "Recipe") -> bool:
    """True if the recipe is written for accelerators, although it names no platform."""
    cluster = recipe.cluster
    is_cluster = cluster.nodes > 1 or (cluster.launcher == "ray" and cluster.devices > 1)
    return is_cluster or recipe.rollout.engine == "vllm"

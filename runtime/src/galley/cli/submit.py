from pathlib import Path
from typing import Annotated

import typer

from galley.cli.arguments import FamilyOption, RecipeArguments, recipe_from
from galley.errors import InputError, require_extra
from galley.hardware import HARDWARE, hardware_named, usual_hardware

DEFAULT_DEADLINE_MINUTES = 24 * 60


def _text(description: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=description, show_default=False)
    return option


def submit(
    arguments: RecipeArguments = None,
    family: FamilyOption = None,
    address: Annotated[
        str | None, _text("The Ray dashboard's URL; by default this host's.")
    ] = None,
    kuberay: Annotated[bool, typer.Option("--kuberay", help="Print a RayJob manifest.")] = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Print an sbatch script.")] = False,
    hardware: Annotated[str | None, _text(f"The nodes, for either: {', '.join(HARDWARE)}.")] = None,
    device_resource: Annotated[str | None, _text("The scheduler's name for a device.")] = None,
    deadline_minutes: Annotated[
        int | None, typer.Option(min=1, help="The scheduler ends the job then; by default a day.")
    ] = None,
    image: Annotated[str | None, _text("KubeRay: an image with Galley installed.")] = None,
    volume_claim: Annotated[str | None, _text("KubeRay: the shared volume's claim.")] = None,
    secret: Annotated[str | None, _text("KubeRay: the Secret that holds HF_TOKEN.")] = None,
) -> None:
    """Run a recipe on a Ray cluster, or print what runs it on Kubernetes or Slurm."""
    from galley.family.discovery import published_config
    from galley.run.at_hand import device_named, fit_of
    from galley.submit.bundle import RECIPE_FILE, bundle
    from galley.submit.kuberay import SHARED, Site, ray_job
    from galley.submit.slurm import sbatch_script

    scheduled = kuberay or slurm
    if kuberay and slurm:
        raise InputError("Choose one of --kuberay and --slurm.")
    _refuse_given(scheduled, "with --kuberay or --slurm", address=address)
    _refuse_given(
        not kuberay, "without --kuberay", image=image, volume_claim=volume_claim, secret=secret
    )
    _refuse_given(
        not scheduled,
        "without --kuberay or --slurm",
        hardware=hardware,
        device_resource=device_resource,
        deadline_minutes=deadline_minutes,
    )
    minutes = deadline_minutes or DEFAULT_DEADLINE_MINUTES
    recipe = recipe_from(arguments, family, for_elsewhere=True)
    hardware = hardware or usual_hardware(recipe.cluster.platforms, recipe.cluster.devices_per_node)
    nodes = hardware_named(hardware)
    if scheduled and published_config(recipe.model.path):
        for problem in fit_of(recipe, device_named(hardware.lower())).problems:
            typer.echo(f"Warning: on {hardware}, {problem}. See 'galley plan'.", err=True)
    job = bundle(recipe, SHARED if kuberay else Path.cwd(), minutes if scheduled else None)
    if kuberay:
        image = image or f"galley:{nodes.platform}"
        site = Site(
            nodes, image, volume_claim or "galley", secret or "galley", device_resource, minutes
        )
        typer.echo(ray_job(job, site), nl=False)
    elif slurm:
        typer.echo(sbatch_script(job, nodes, device_resource, minutes), nl=False)
    else:
        require_extra("ray", "ray", "galley submit")
        from galley.cluster.ray.jobs import run_job

        command = f"python -m galley train {RECIPE_FILE}"
        raise typer.Exit(
            run_job(address, job.name, command, job.files, lambda text: typer.echo(text, nl=False))
        )


def _refuse_given(is_idle: bool, because: str, **options: object) -> None:
    for name, value in options.items():
        if is_idle and value is not None:
            raise InputError(f"--{name.replace('_', '-')} has no effect {because}.")

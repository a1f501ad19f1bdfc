"""Renders an sbatch script that starts Ray on its allocation and trains."""

import json
import re
import shlex
from importlib.resources import files
from string import Template

from galley.errors import InputError
from galley.hardware import Hardware
from galley.ops.submit.bundle import RECIPE_FILE, Bundle

GRES = re.compile(r"(?a)\w[\w.+/-]*(:[\w.+-]+)?")


class _Script(Template):
    delimiter = "@"  # the shell already uses $


def sbatch_script(job: Bundle, hardware: Hardware, resource: str | None, minutes: int) -> str:
    job.check_fits(hardware)
    if resource and not GRES.fullmatch(resource):  # no quoting keeps a line end in an #SBATCH line
        raise InputError(
            f"--device-resource {resource!r} is not valid. Give NAME[:TYPE], as in "
            f"{hardware.slurm_resource}, without a count."
        )
    cluster = job.recipe.cluster
    devices = cluster.devices_per_node
    custom = f"--resources={json.dumps({hardware.ray_resource: devices})}"
    variables = {**job.variables, "GALLEY_PLATFORM": hardware.platform}
    return _Script(files(__package__).joinpath("job.sbatch").read_text()).substitute(
        name=job.name,
        nodes=cluster.nodes,
        gres=shlex.quote(f"{resource or hardware.slurm_resource}:{devices}"),
        minutes=minutes,
        variables=" ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items()),
        devices=shlex.quote(f"--num-gpus={devices}" if hardware.ray_resource == "GPU" else custom),
        files="\n".join(_writing(path, text) for path, text in job.files.items()),
        recipe=RECIPE_FILE,
    )


def _writing(path: str, text: str) -> str:
    """Returns a shell command that writes the file, by a here-document that expands nothing."""
    marker = "END"
    while marker in text:
        marker += "_"
    body = text.removesuffix("\n")
    return f"write {shlex.quote(path)} <<'{marker}'\n{body}\n{marker}"

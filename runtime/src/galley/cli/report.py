from pathlib import Path
from typing import Annotated

import typer

from galley.errors import InputError, explaining_os_errors, require_extra


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders. Several are overlaid.")],
    out: Annotated[Path, typer.Option(help="An .html or a .png file.")] = Path("report.html"),
) -> None:
    """Write a report of runs: their diagnoses, curves, samples and timeline."""
    from galley.ops.report.history import read_histories
    from galley.ops.report.saving import is_free_or_report, write_page

    histories = read_histories(runs)
    with explaining_os_errors(f"{out} cannot be written"):
        if out.suffix.lower() not in (".html", ".png"):
            raise InputError(f"--out {out} must end in .html or .png.")
        if not is_free_or_report(out):
            raise InputError(
                f"{out} exists, and is not a report as Galley wrote it. Choose another --out, or "
                "delete it."
            )
        if out.suffix.lower() == ".png":
            require_extra("matplotlib", "plot", "A PNG report")
            from galley.ops.report.picture import draw_picture

            draw_picture(histories, out)
        else:
            write_page(histories, out)
    typer.echo(out)

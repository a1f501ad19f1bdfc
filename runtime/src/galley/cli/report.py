from pathlib import Path
from typing import Annotated

import typer

from galley.errors import InputError, require_extra
from galley.files import write_text


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders. Several are overlaid.")],
    out: Annotated[Path, typer.Option(help="An .html or a .png file.")] = Path("report.html"),
) -> None:
    """Draw the curves, times and answers of runs."""
    from galley.report.history import read_histories

    histories = read_histories(runs)
    try:
        if out.suffix.lower() == ".png":
            require_extra("matplotlib", "plot", "A PNG report")
            from galley.report.picture import draw_picture

            draw_picture(histories, out)
        elif out.suffix.lower() == ".html":
            from galley.report.page import render_page

            write_text(out, render_page(histories))
        else:
            raise InputError(f"--out {out} must end in .html or .png.")
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}.") from None
    typer.echo(out)

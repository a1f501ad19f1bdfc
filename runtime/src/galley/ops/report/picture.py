"""Draws the headline curves as a PNG."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from galley.errors import InputError
from galley.files import replacing_file
from galley.ops.report.history import History, metrics_in
from galley.ops.report.saving import PICTURE_SOFTWARE

COLUMNS, MAX_CHARTS = 3, 6


def draw_picture(histories: Sequence[History], path: Path) -> None:
    if not (metrics := metrics_in(histories)[0][:MAX_CHARTS]):
        raise InputError("These runs have no metrics to draw yet.")
    rows = -(-len(metrics) // COLUMNS)
    figure = Figure((4 * COLUMNS, 2.6 * rows + 0.4), layout="constrained")
    lines = {}
    for number, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, COLUMNS, number, title=metric, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        for history in (history for history in histories if history.curve(metric)):
            steps, values = zip(*history.curve(metric), strict=True)
            marker = "." if len(steps) < 30 else None
            (lines[history.name],) = axes.plot(steps, values, color=history.colour, marker=marker)
    labels = [name.replace("$", r"\$") for name in lines]
    figure.legend(list(lines.values()), labels, loc="outside upper center", ncols=3, frameon=False)
    with replacing_file(path) as scratch:
        figure.savefig(scratch, dpi=90, format="png", metadata={"Software": PICTURE_SOFTWARE})

"""Draws the headline curves as a PNG."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from galley.errors import InputError
from galley.files import replacing_file
from galley.ops.report.history import History
from galley.ops.report.layout import HEADLINE
from galley.ops.report.saving import PICTURE_SOFTWARE

COLUMNS, MAX_CHARTS = 3, 6
LEGEND_CHARACTERS = 120  # about what fits across the picture


def draw_picture(histories: Sequence[History], path: Path) -> None:
    drawn = [name for name in HEADLINE if any(history.curve(name) for history in histories)]
    if not (metrics := drawn[:MAX_CHARTS]):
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
            (lines[history.label],) = axes.plot(steps, values, color=history.colour, marker=marker)
    labels = [label.replace("$", r"\$") for label in lines]
    columns = max(1, min(COLUMNS, LEGEND_CHARACTERS // max(map(len, labels))))
    figure.legend(
        list(lines.values()), labels, loc="outside upper center", ncols=columns, frameon=False
    )
    with replacing_file(path) as scratch:
        figure.savefig(scratch, dpi=90, format="png", metadata={"Software": PICTURE_SOFTWARE})

"""Renders a report as one HTML file, with no script and no outside resource."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from statistics import fmean
from typing import Any

from jinja2 import Environment

from galley.ops.report.history import History, metrics_in

LEFT, TOP, WIDTH, HEIGHT = 62, 10, 288, 150
MAX_POINTS, MAX_MARKED_POINTS = 600, 30
SAMPLED_STEPS, SAMPLES_PER_STEP = 3, 4


@dataclass(frozen=True)
class Chart:
    metric: str
    lines: list[tuple[History, list[tuple[float, float]]]]
    levels: list[tuple[float, str]]
    steps: list[tuple[float, int]]


def render_page(histories: Sequence[History]) -> str:
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    headline, others = (
        [_chart(name, histories) for name in part] for part in metrics_in(histories)
    )
    longest = max(sum(history.seconds_by_phase.values()) for history in histories)
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["as_text"] = _as_text
    return environment.from_string(template).render(
        histories=histories,
        headline=headline,
        others=others,
        longest=longest,
        samples=[(history, _some_samples(history)) for history in histories if history.samples],
        plot={"left": LEFT, "right": LEFT + WIDTH, "bottom": TOP + HEIGHT},
        most_marked=MAX_MARKED_POINTS,
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _chart(metric: str, histories: Sequence[History]) -> Chart:
    curves = [(history, _thinned(history.curve(metric))) for history in histories]
    steps, values = zip(*(point for _, curve in curves for point in curve), strict=True)
    last, low, high = max(1, int(max(steps))), float(min(values)), float(max(values))
    if high - low <= 1e-9 * abs(high):
        low, high = low - (abs(low) or 1), high + (abs(high) or 1)

    def x(step: float) -> float:
        return round(LEFT + WIDTH * step / last, 1)

    def y(value: float) -> float:
        return round(TOP + HEIGHT * (high - value) / (high - low), 1)

    levels = (low, (low + high) / 2, high)
    digits = next((n for n in range(3, 7) if len({f"{v:.{n}g}" for v in levels}) == 3), 7)
    return Chart(
        metric,
        [(history, [(x(step), y(value)) for step, value in curve]) for history, curve in curves],
        [(y(value), f"{value:.{digits}g}") for value in levels],
        [(x(step), step) for step in sorted({0, last // 2, last})],
    )


def _thinned(curve: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Averages neighbouring steps, where there are more steps than pixels."""
    size = -(-len(curve) // MAX_POINTS) or 1
    runs = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(run[-1][0], fmean(value for _, value in run)) for run in runs]


def _some_samples(history: History) -> list[dict[str, Any]]:
    """Returns samples of the first, middle and last step, from validation if there are any."""
    samples = [sample for sample in history.samples if sample["split"] == "val"] or history.samples
    steps = sorted({sample["step"] for sample in samples})
    shown = sorted(
        {steps[n * (len(steps) - 1) // (SAMPLED_STEPS - 1)] for n in range(SAMPLED_STEPS)}
    )
    return [
        s for step in shown for s in [s for s in samples if s["step"] == step][:SAMPLES_PER_STEP]
    ]

"""Renders a report as one HTML file, which holds its data and scripts and requests nothing."""

import hashlib
import math
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jinja2 import Environment, Template

from galley.errors import InputError
from galley.ops.report.curves import Point, curves_of, encoded, longest_allowed, thinned
from galley.ops.report.diagnoses import diagnose
from galley.ops.report.embedding import pack
from galley.ops.report.history import COLOURS, History
from galley.ops.report.labels import compare_recipes
from galley.ops.report.layout import arrange
from galley.ops.report.samples import choose_samples
from galley.ops.report.timeline import read_timeline

MAX_BYTES = 9_500_000
# Curves and timelines of these sizes take about half of the page. The samples get the rest.
MAX_POINTS, MAX_SPANS = 800_000, 120_000
STYLES = ("page.css", "curves.css", "samples.css", "timeline.css")
# The scripts share one scope, and each uses only those before it.
SCRIPTS = (
    "elements.js",
    "data.js",
    "series.js",
    "chart.js",
    "curves.js",
    "values.js",
    "answers.js",
    "samples.js",
    "prompts.js",
    "timeline.js",
    "recipe.js",
    "summary.js",
    "main.js",
)
BOKEH_SCRIPTS = ("bokeh.min.js", "bokeh-api.min.js")


def render_page(histories: Sequence[History]) -> str:
    curves = [curves_of(history.steps) for history in histories]
    most_points = longest_allowed([len(c) for run in curves for c in run.values()], MAX_POINTS)
    runs = [
        _describe(history, own, most_points, MAX_SPANS // len(histories))
        for history, own in zip(histories, curves, strict=True)
    ]
    sections = arrange({metric for run in curves for metric in run})
    report = {
        "runs": runs,
        "sections": [
            {"title": title, "charts": [asdict(chart) for chart in charts]}
            for title, charts in sections.items()
        ],
        "settings": [asdict(s) for s in compare_recipes([h.recipe for h in histories])],
        "colours": COLOURS,
    }
    data = {"report": pack([report])}

    code_size = sum(len(text.encode()) for text in (*_scripts(), *map(_asset, STYLES)))
    room = (MAX_BYTES - code_size) * 3 // 4 - data["report"].size  # base64 makes 4 bytes of 3
    for number, (history, run) in enumerate(zip(histories, runs, strict=True)):
        diagnosed = {d[end] for d in run["diagnoses"] for end in ("first_step", "last_step")}
        share = room // (len(histories) - number)
        splits = choose_samples(history.folder / "samples.jsonl", share, diagnosed)
        logged = {name: encoded(list(split.logged.items())) for name, split in splits.items()}
        added = {f"groups-{number}-{name}": split.groups for name, split in splits.items()}
        added[f"logged-{number}"] = pack([logged])
        room -= sum(packed.size for packed in added.values())
        data |= added

    return _template().render(
        names=[history.name for history in histories],
        styles=map(_asset, STYLES),
        scripts=_scripts(),
        script_hashes=map(_policy_hash, _scripts()),
        data={name: packed.as_base64() for name, packed in data.items()},
    )


def _describe(
    history: History, curves: dict[str, list[Point]], most_points: int, most_spans: int
) -> dict[str, Any]:
    phases = history.seconds_by_phase
    return {
        "name": history.name,
        "label": history.label,
        "colour": history.colour,
        "has_recipe": bool(history.recipe),
        "last_step": history.steps[-1]["step"] if history.steps else 0,
        "curves": {name: encoded(thinned(curve, most_points)) for name, curve in curves.items()},
        "is_thinned": any(len(curve) > most_points for curve in curves.values()),
        "phases": phases if all(map(math.isfinite, phases.values())) else {},
        "diagnoses": [asdict(diagnosis) for diagnosis in diagnose(history.steps, history.recipe)],
        "timeline": read_timeline(history.folder / "timeline.jsonl", most_spans),
    }


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_asset("page.html"))


@cache
def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


@cache
def _scripts() -> list[str]:
    """Returns BokehJS and the page's own scripts. Importing bokeh would take about a second."""
    if not ((bokeh := find_spec("bokeh")) and bokeh.origin):
        raise InputError("A report needs bokeh. In Galley's checkout, run: pip install ./runtime")
    folder = Path(bokeh.origin).parent / "server/static/js"
    library = [(folder / name).read_text(encoding="utf-8") for name in BOKEH_SCRIPTS]
    return [*library, *map(_asset, SCRIPTS)]


@cache
def _policy_hash(script: str) -> str:
    """Returns the term by which a Content-Security-Policy lets exactly this script run."""
    return f"'sha256-{b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"

"""Arranges metrics into charts, and charts into the sections of the page."""

import re
from collections.abc import Collection
from dataclasses import dataclass

HEADLINE = (
    "train/reward",
    "val/accuracy",
    "train/loss",
    "val/loss",
    "train/grad_norm",
    "train/entropy",
    "train/kl",
    "train/gen_kl_error",
    "train/response_tokens",
    "train/truncated",
    "train/flat_groups",
    "train/turns",
    "train/tool_calls",
    "train/tool_errors",
    "time/step",
)
OVERVIEW, VALIDATION, OTHER = "Overview", "Validation", "Other"
SECTION_BY_PREFIX = {
    "val": VALIDATION,
    "train": "Training",
    "critic": "Critic",
    "moe": "Experts",
    "time": "Time, speed and memory",
    "speed": "Time, speed and memory",
    "memory": "Time, speed and memory",
    "data": "Data",
}
PASS_AT_K = re.compile(r"(.*/pass@)(\d+)")
SCORE_OF_A_SET = re.compile(r"val/(?!reward/)([^/]+)/(?:accuracy|loss)")


@dataclass(frozen=True)
class Chart:
    """One pair of axes. It has one metric, or the pass@K of one validation set for each K."""

    title: str
    metrics: list[str]


def arrange(metrics: Collection[str]) -> dict[str, list[Chart]]:
    """Returns the charts of each section. `X_low` and `X_high` are a band, and get no chart."""
    banded = [name for name in metrics if {f"{name}_low", f"{name}_high"} <= set(metrics)]
    edges = {f"{name}_{edge}" for name in banded for edge in ("low", "high")}
    charts: dict[str, Chart] = {}
    for metric in sorted(set(metrics) - edges, key=_by_name_then_k):
        title = f"{match[1]}K" if (match := PASS_AT_K.fullmatch(metric)) else metric
        charts.setdefault(title, Chart(title, [])).metrics.append(metric)

    scores = {title: match[1] for title in charts if (match := SCORE_OF_A_SET.fullmatch(title))}
    first = [*HEADLINE[:2], "val/pass@K", *scores, *HEADLINE[2:]]
    sets = {name: f"{VALIDATION}: {name}" for name in scores.values()}
    sections: dict[str, list[Chart]] = {
        title: []
        for title in (OVERVIEW, VALIDATION, *sets.values(), *SECTION_BY_PREFIX.values(), OTHER)
    }
    sections[OVERVIEW] = [charts.pop(title) for title in first if title in charts]
    for title, chart in charts.items():
        match title.split("/"):
            case ["val", name, _, *_] if name in sets:
                sections[sets[name]].append(chart)
            case [prefix, *_]:
                sections[SECTION_BY_PREFIX.get(prefix, OTHER)].append(chart)
    return {title: members for title, members in sections.items() if members}


def _by_name_then_k(metric: str) -> tuple[str, int]:
    match = PASS_AT_K.fullmatch(metric)
    return (match[1], int(match[2])) if match else (metric, 0)

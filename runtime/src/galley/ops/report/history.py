"""Reads the metrics and recipes of the runs that a report shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

from galley.errors import InputError
from galley.files import read_json_object
from galley.journal import read_journal
from galley.ops.report.labels import label_runs
from galley.recipe.files import parse_yaml

# Okabe and Ito's palette can be told apart with any kind of colour vision.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


@dataclass(frozen=True)
class History:
    """A run as a report sees it. `name` is its folder's, and `label` tells it from the others."""

    folder: Path
    name: str
    label: str
    colour: str
    recipe: dict[str, Any]
    steps: list[dict[str, Any]]

    def curve(self, metric: str) -> list[tuple[int, float]]:
        return [
            (s["step"], s[metric]) for s in self.steps if math.isfinite(s.get(metric, math.nan))
        ]

    @property
    def seconds_by_phase(self) -> dict[str, float]:
        """Returns each phase's mean seconds over the training steps."""
        if not (trained := [step for step in self.steps if "time/step" in step]):
            return {}
        step, rollout, sync, validation = (
            fmean(row.get(f"time/{phase}", 0.0) for row in trained)
            for phase in ("step", "rollout", "sync", "validation")
        )
        return {
            "weight sync": sync,
            "sampling and scoring": rollout - sync,
            "update": step - rollout,
            "validation": validation,
        }


def read_histories(runs: Sequence[Path]) -> list[History]:
    for run in runs:
        if not (run / "metrics.jsonl").is_file():
            raise InputError(f"{run} has no metrics.jsonl. Name a run folder.")
    names = [run.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = list(map(str, runs))
    recipes = [_read_recipe(run) for run in runs]
    return [
        History(run, name, label, colour, recipe, read_journal(run / "metrics.jsonl"))
        for run, name, label, colour, recipe in zip(
            runs, names, label_runs(names, recipes), cycle(COLOURS), recipes
        )
    ]


def _read_recipe(folder: Path) -> dict[str, Any]:
    """Reads a recipe without validating it, since its family and files may not be here."""
    if not (path := folder / "recipe.yaml").is_file():
        match read_json_object(folder / "result.json"):  # as `galley eval` writes it
            case {"model": str(model), "recipe": dict(recipe)}:
                return recipe | {"model": model}
        return {}
    if not isinstance(recipe := parse_yaml(path, str(path)), dict):
        raise InputError(f"{path} is not a recipe. Mend it, or move it out of the run folder.")
    return recipe

"""Reads the metrics and samples that a report shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from galley.errors import InputError
from galley.journal import read_journal

# Okabe and Ito's palette can be told apart with any kind of colour vision.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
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
    "train/turns",
    "train/tool_calls",
    "train/tool_errors",
    "time/step",
)


@dataclass(frozen=True)
class History:
    name: str
    colour: str
    steps: list[dict[str, Any]]
    samples: list[dict[str, Any]]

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
    histories, names = [], [run.resolve().name for run in runs]
    for number, run in enumerate(runs):
        if not (run / "metrics.jsonl").is_file():
            raise InputError(f"{run} has no metrics.jsonl. Name a run folder.")
        name = names[number] if len(set(names)) == len(names) else str(run)
        journals = (read_journal(run / file) for file in ("metrics.jsonl", "samples.jsonl"))
        histories.append(History(name, COLOURS[number % len(COLOURS)], *journals))
    return histories


def metrics_in(histories: Sequence[History]) -> tuple[list[str], list[str]]:
    """Returns the names of the headline metrics that have values, and of the others."""
    names = {name for history in histories for step in history.steps for name in step} - {"step"}
    drawn = {name for name in names if any(history.curve(name) for history in histories)}
    return [name for name in HEADLINE if name in drawn], sorted(drawn - set(HEADLINE))

"""Finds a run's faults in its metrics, either while it goes on or afterwards."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from galley.ops.report.diagnosis_rules import RULES, Finding, Rule

RECIPE_KEY = re.compile(r"\b[a-z]+(?:\.[a-z_]+)+")


@dataclass(frozen=True)
class Diagnosis:
    """A fault that held from `first_step` to `last_step`."""

    title: str
    evidence: str
    """The figures that show the fault, as they were at `last_step`."""
    advice: str
    keys: tuple[str, ...]
    """The recipe keys that the advice names, with the likeliest cure first."""
    metric: str
    """The metric whose curve shows the fault."""
    first_step: int
    last_step: int
    is_current: bool
    """True if the fault still holds at the run's last step."""


class Diagnoser:
    """Takes a run's steps in order. A step costs the same however many came before it."""

    def __init__(self, recipe: Mapping[str, Any]) -> None:
        self._rules = [rule(recipe) for rule in RULES]
        self._current: dict[Rule, Diagnosis] = {}
        self._longest_past: dict[Rule, Diagnosis] = {}

    def add(self, step: Mapping[str, Any]) -> None:
        """Takes the next line of metrics.jsonl."""
        for rule in self._rules:
            if not rule.add(step):
                continue
            before, finding = self._current.pop(rule, None), rule.check()
            if finding:
                first = before.first_step if before else rule.first_step
                self._current[rule] = _diagnosis(finding, first, step["step"])
            elif before:
                longest = max(before, self._longest_past.get(rule, before), key=_duration)
                self._longest_past[rule] = replace(longest, is_current=False)

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """The faults that hold now, and then the longest stretch of each one that has passed."""
        current = [self._current[rule] for rule in self._rules if rule in self._current]
        return current + [d for rule, d in self._longest_past.items() if rule not in self._current]


def diagnose(steps: Sequence[Mapping[str, Any]], recipe: Mapping[str, Any]) -> list[Diagnosis]:
    """Returns the faults in the lines of metrics.jsonl. `recipe` is recipe.yaml, or empty."""
    diagnoser = Diagnoser(recipe)
    for step in steps:
        diagnoser.add(step)
    return diagnoser.diagnoses


def _diagnosis(finding: Finding, first_step: int, last_step: int) -> Diagnosis:
    title, evidence, advice, metric = finding
    keys = tuple(dict.fromkeys(RECIPE_KEY.findall(advice)))
    return Diagnosis(title, evidence, advice, keys, metric, first_step, last_step, is_current=True)


def _duration(diagnosis: Diagnosis) -> int:
    return diagnosis.last_step - diagnosis.first_step

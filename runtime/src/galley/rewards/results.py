"""Reads what a reward function returned into a result for each answer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from galley.errors import InputError

TOTAL_KEYS = ("score", "reward")


@dataclass(frozen=True)
class RewardResult:
    """The reward of one answer, from one function or from all of a recipe's."""

    total: float = math.nan
    """NaN if the answer is unfinished, the call failed, or the reward does not apply."""
    correct: bool | None = None
    """None if `reward.function` gave no verdict."""
    parts: dict[str, float] = field(default_factory=dict)
    is_unfinished: bool = False
    """True if the answer has no score through the model's own fault."""
    failure: str | None = None
    """Why a call gave no score."""
    timed_out: bool = False
    agent_failed: bool = False
    """True if the failure is that of an environment or a program, so that no reward was called."""
    metrics: dict[str, float] = field(default_factory=dict)
    """What the function passed to TRL's `log_metric`."""
    extra: dict[str, Any] = field(default_factory=dict)
    """What the function passed to TRL's `log_extra` for this answer."""

    @property
    def is_left_out(self) -> bool:
        return math.isnan(self.total) and not self.is_unfinished


UNFINISHED = RewardResult(correct=False, is_unfinished=True)
TIMED_OUT = RewardResult(failure="ran out of time (reward.timeout_seconds)", timed_out=True)


def read_result(returned: Any) -> RewardResult:
    """Reads a number, None or a dict, whose total is its `score` or `reward`, or else its sum."""
    total, parts = returned, {}
    if isinstance(returned, Mapping):
        given = {str(name): value for name, value in returned.items() if value is not None}
        parts = {name: n for name, value in given.items() if (n := _as_number(value)) is not None}
        if key := next((key for key in TOTAL_KEYS if key in returned), None):
            total = parts.pop(key, returned[key])
        elif returned and len(parts) == len(given):
            total = sum(parts.values()) if parts else None
    if total is None:
        return RewardResult()
    if (number := _as_number(total)) is None:
        raise InputError(f"returned {returned!r:.80}, not a finite number, a dict of them or None")
    return RewardResult(number, parts.get("acc", number) >= 1, parts)


def read_group_results(returned: Any, count: int) -> list[RewardResult]:
    """Reads the list of a function that scores a group. As in TRL, NaN there means None."""
    is_list = isinstance(returned, Iterable) and not isinstance(returned, str | Mapping)
    values = list(returned) if is_list and getattr(returned, "ndim", None) != 0 else []
    if len(values) != count:
        raise InputError(
            f"returned {returned!r:.80}, not a list with a reward for each of {count} completions"
        )
    return [read_result(None if value != value else value) for value in values]


def _as_number(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:  # numpy's and torch's scalars
        value = value.item()
    try:
        return float(value) if isinstance(value, Real) and math.isfinite(value) else None
    except OverflowError:  # an integer that no float holds
        return None

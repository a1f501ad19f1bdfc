"""Sums up the rewards of a batch of answers."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from galley.rewards.results import RewardResult


def reward_metrics(results: Sequence[RewardResult]) -> dict[str, float]:
    """Returns accuracy, the rewards' parts and the counts of answers without a score."""
    metrics = {
        "accuracy": _mean(r.correct for r in results if r.correct is not None),
        "reward_errors": sum(bool(r.failure) and not r.timed_out for r in results),
        "reward_timeouts": sum(r.timed_out for r in results),
        "unfinished": fmean(r.is_unfinished for r in results),
        "left_out": fmean(r.is_left_out for r in results),
    }
    scored = [r for r in results if not math.isnan(r.total)]
    unfinished = sum(r.is_unfinished for r in results)
    for name in dict.fromkeys(name for r in scored for name in r.parts):
        # A reward that did not apply has NaN under its label, and none of its own parts.
        label = name.partition("/")[0]
        if values := [r.parts.get(name, 0.0) for r in scored if not _is_nan(r, label)]:
            metrics[f"reward/{name}"] = fmean(values + [min(0.0, *values)] * unfinished)
    for name in dict.fromkeys(name for r in results for name in r.metrics):
        metrics[f"reward/{name}"] = _mean(r.metrics[name] for r in results if name in r.metrics)
    return metrics


def _is_nan(result: RewardResult, part: str) -> bool:
    return math.isnan(result.parts.get(part, 0.0))


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [math.nan])

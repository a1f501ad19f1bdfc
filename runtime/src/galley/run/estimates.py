"""Estimates avg@k and pass@k from judged answers, with confidence intervals over prompts."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

Z = NormalDist().inv_cdf(0.975)
Verdicts = Sequence[bool | None]
"""Says of each answer to one prompt whether it is correct. None is an answer with no verdict."""


class Estimate(NamedTuple):
    """A mean over prompts, and the ends of its 95% confidence interval."""

    mean: float
    low: float
    high: float


def pass_at_k(verdicts: Verdicts, k: int) -> float:
    """Returns the share of the subsets of k judged answers that hold a correct one.

    This is the unbiased estimator of Chen et al. (2021), and for k = 1 the prompt's accuracy.
    If fewer than k answers were judged, the one subset is all of them. If none was, it is NaN.
    """
    judged = [verdict for verdict in verdicts if verdict is not None]
    if not judged:
        return math.nan
    k, wrong = min(k, len(judged)), len(judged) - sum(judged)
    return 1 - math.comb(wrong, k) / math.comb(len(judged), k)


def reported_ks(sizes: Iterable[int]) -> list[int]:
    """Returns the k of each pass@k for groups of these sizes: powers of two, and the least size."""
    size = min(sizes, default=1)
    return sorted({*(2**power for power in range(size.bit_length())), size} - {1})


def rate(values: Sequence[float]) -> Estimate:
    """Estimates the mean of the prompts' values, which lie between 0 and 1.

    The plain normal interval has no width when every prompt fails. So about two prompts at 0 and
    two at 1 are added first, which for one answer a prompt is the Agresti-Coull interval.
    """
    return _with_extremes(values, 0.0, 1.0, Z**2 / 2)


def rate_difference(differences: Sequence[float]) -> Estimate:
    """Estimates the mean of the prompts' differences between two rates.

    One prompt at -1 and one at 1 are added, which for one answer is the Bonett-Price interval.
    """
    return _with_extremes(differences, -1.0, 1.0, 1.0)


def mean_difference(differences: Sequence[float]) -> Estimate:
    """Estimates the mean of differences that have no known range, by the normal interval."""
    mean, count = fmean(differences), len(differences)
    margin = Z * math.sqrt(variance(differences) / count) if count > 1 else math.inf
    return Estimate(mean, mean - margin, mean + margin)


def sampled_metrics(prompts: Sequence[Verdicts], ks: Iterable[int]) -> dict[str, float]:
    """Returns the accuracy and each pass@k, with the ends of their intervals."""
    metrics: dict[str, float] = {}
    for name, k in {"accuracy": 1, **{f"pass@{k}": k for k in ks}}.items():
        values = [value for each in prompts if not math.isnan(value := pass_at_k(each, k))]
        if values:
            metrics |= dict(zip((name, f"{name}_low", f"{name}_high"), rate(values), strict=True))
    return metrics


def _with_extremes(values: Sequence[float], least: float, most: float, weight: float) -> Estimate:
    """Returns the mean, and the normal interval after `weight` values are added at each extreme."""
    count = len(values) + 2 * weight
    centre = (sum(values) + weight * (least + most)) / count
    squares = sum((value - centre) ** 2 for value in values)
    squares += weight * ((least - centre) ** 2 + (most - centre) ** 2)
    margin = Z * math.sqrt(squares) / count
    return Estimate(fmean(values), max(centre - margin, least), min(centre + margin, most))

"""Turns the lines of metrics.jsonl into the curves that the page holds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

Point = tuple[int, float]


def curves_of(steps: Iterable[Mapping[str, Any]]) -> dict[str, list[Point]]:
    """Returns each metric's points. Values that are not finite stay, since the page marks them."""
    curves = defaultdict(list)
    for line in steps:
        for metric, value in line.items():
            if metric != "step" and isinstance(value, int | float):
                curves[metric].append((line["step"], value))
    return curves


def longest_allowed(lengths: Sequence[int], total: int) -> int:
    """Returns the length to which the long curves must be cut, for all to have `total` points."""
    for done, length in enumerate(sorted(lengths)):
        if length > (share := total // (len(lengths) - done)):
            return share
        total -= length
    return max(lengths, default=0)


def thinned(curve: list[Point], most: int) -> list[Point]:
    """Keeps the ends, and the lowest and highest point of each stretch, so that no spike is lost.

    A stretch with a value that is not finite keeps one of those too, beyond `most`.
    """
    if len(curve) <= most:
        return curve
    size = math.ceil(len(curve) / max(1, most // 2 - 1))
    kept = dict([curve[0], curve[-1]])
    for start in range(0, len(curve), size):
        stretch = curve[start : start + size]
        if finite := [point for point in stretch if math.isfinite(point[1])]:
            kept.update(pick(finite, key=lambda point: point[1]) for pick in (min, max))
        if len(finite) < len(stretch):
            kept.update([next(point for point in stretch if not math.isfinite(point[1]))])
    return sorted(kept.items())


def encoded(curve: Sequence[Point]) -> dict[str, list[Any]]:
    """Returns the gaps between the steps, which compress to almost nothing, and the values."""
    steps = [0, *(step for step, _ in curve)]
    return {
        "gaps": [step - before for before, step in pairwise(steps)],
        "values": [_rounded(value) for _, value in curve],
    }


def _rounded(value: float) -> float | None:
    """Keeps whole numbers exact, and seven significant digits of others, as float32 does."""
    if not math.isfinite(value):
        return None
    return int(value) if value == int(value) else float(f"{value:.7g}")

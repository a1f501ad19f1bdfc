"""Dividing a rollout into several updates, and reporting them as one."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from galley.algorithms.base import Metrics
from galley.data.prompts import permutation


def minibatches(
    groups: int, group_size: int, *, epochs: int, parts: int, seed: int
) -> Iterator[list[int]]:
    """The samples of each update. Groups stay whole, so that they go on sharing their prompt."""
    for epoch in range(epochs):
        for part in np.array_split(permutation(groups, seed, epoch), parts):
            yield [
                group * group_size + i for group in sorted(part.tolist()) for i in range(group_size)
            ]


def mean_of_updates(updates: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for update in updates for name in update)
    return {f"train/{name}": fmean(update.get(name, 0.0) for update in updates) for name in names}

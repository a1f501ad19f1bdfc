"""Counts the FLOPs and the seconds of training, for MFU."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

from galley.packing.batch import Sample
from galley.plan.dimensions import Dimensions

PASSES = 3  # a backward pass costs two forward ones


@dataclass
class FlopCounter:
    flops: float = 0.0
    seconds: float = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


def training_flops(model: Dimensions, samples: Sequence[Sample], head_rows: int) -> float:
    """Returns useful FLOPs: no padding or recomputation, and each group's prompt counts once."""
    tokens = pairs = 0
    for prompt, group in groupby(samples, key=lambda sample: sample.prompt):
        for before, length in [(0, len(prompt)), *((len(prompt), s.own_tokens) for s in group)]:
            tokens += length
            pairs += length * before + length * (length + 1) // 2
    head = sum(sample.scored_tokens for sample in samples) * head_rows * model.hidden
    attention = 2 * pairs * model.attention_layers * model.query_heads * model.head_width
    return PASSES * 2 * (tokens * model.active_weights + attention + head)

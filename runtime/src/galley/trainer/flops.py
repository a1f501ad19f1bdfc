"""Counts the FLOPs and the seconds of training, for MFU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from galley.packing.tree import PrefixTree
from galley.plan.dimensions import Dimensions

# A backward pass costs two forward ones, or one where a weight needs no gradient.
PASSES, PASSES_OF_FROZEN_WEIGHTS = 3, 2


@dataclass
class FlopCounter:
    flops: float = 0.0
    seconds: float = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


def training_flops(
    model: Dimensions, tree: PrefixTree, head_rows: int, *, has_adapter: bool = False
) -> float:
    """Returns useful FLOPs: no padding or recomputation, and each shared prefix counts once."""
    pairs = sum(node.length * (node.start + node.end + 1) // 2 for node in tree.nodes)
    head = sum(sample.scored_tokens for sample in tree.samples) * head_rows * model.hidden
    attention = 2 * pairs * model.attention_layers * model.query_heads * model.head_width
    passes = PASSES_OF_FROZEN_WEIGHTS if has_adapter else PASSES
    return 2 * (passes * (tree.tokens * model.active_weights + head) + PASSES * attention)

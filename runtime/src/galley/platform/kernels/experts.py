"""Implements the portable grouped matrix product for experts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class AdaptedExperts(NamedTuple):
    """Stands for the stack `weight` + `scale` x `b` @ `a`, which is too large to compute."""

    weight: Tensor
    a: Tensor
    b: Tensor
    scale: float


Experts = Tensor | AdaptedExperts


def sequential_linear(
    rows: Tensor,
    weights: Tensor,
    counts: Tensor,
    linear: Callable[[Tensor, Tensor], Tensor] = torch.nn.functional.linear,
) -> Tensor:
    """Multiplies each expert's `counts` sorted rows by its slice of [experts, out, in] weights."""
    # Indexing in place of `unbind` would give each expert a gradient the size of all of them.
    pairs = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
    outputs = [linear(own, weight) for own, weight in pairs if len(own)]
    return torch.cat(outputs) if outputs else linear(rows, weights[0])

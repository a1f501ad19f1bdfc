"""Implements the portable grouped matrix product for experts."""

from collections.abc import Callable

import torch
from torch import Tensor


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

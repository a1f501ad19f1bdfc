"""The portable product of each expert with its own rows."""

from collections.abc import Callable

import torch
from torch import Tensor


def sequential_linear(
    rows: Tensor,
    weights: Tensor,
    counts: Tensor,
    linear: Callable[[Tensor, Tensor], Tensor] = torch.nn.functional.linear,
) -> Tensor:
    """`rows` are sorted by expert, `counts` of each; `weights` are [experts, out, in]."""
    # Unbound once: indexing would give each expert a gradient the size of all of them.
    pairs = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
    outputs = [linear(own, weight) for own, weight in pairs if len(own)]
    return torch.cat(outputs) if outputs else linear(rows, weights[0])

"""Measures and clips a gradient that is divided among the ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from galley.packing.collectives import Group, summed


def total_norm(gradients: Sequence[Tensor], device: torch.device, group: Group) -> float:
    """Returns the norm over all the group's ranks, for one all-reduce and one host wait."""
    own = torch.nn.utils.get_total_norm(gradients) if gradients else torch.zeros((), device=device)
    return summed(own.to(device).square(), group).sqrt().item()


def clip(gradients: Sequence[Tensor], norm: float, limit: float | None) -> None:
    """Scales the gradients as `clip_grad_norm_` does, but leaves them alone within the limit."""
    if gradients and limit is not None and (factor := limit / (norm + 1e-6)) < 1:
        torch._foreach_mul_(list(gradients), factor)

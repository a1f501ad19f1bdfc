"""Implements the portable kernels of experts: sorting tokens, and the grouped matrix product."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
    if not len(rows):  # the weights still get a gradient, of zeros
        return linear(rows, weights[0])
    # Indexing in place of `unbind` would give each expert a gradient the size of all of them.
    pairs = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
    return torch.cat([linear(own, weight) for own, weight in pairs if len(own)])


def count_rows(chosen: Tensor, experts: int) -> Tensor:
    """Counts how often each expert is chosen. `bincount` would make the host wait."""
    flat = chosen.flatten()
    return flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))


def permute(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    order = sorting_order(chosen)
    return reordered(tokens, order, chosen.shape[1]), inverse(order)


def unpermute(rows: Tensor, weights: Tensor, places: Tensor) -> Tensor:
    by_token: Tensor = reordered(rows, places.long()).unflatten(0, weights.shape)
    return (by_token * weights[..., None]).sum(1)


def sorting_order(experts: Tensor) -> Tensor:
    return experts.flatten().float().argsort(stable=True)  # some devices sort integers slowly


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def reordered(rows: Tensor, order: Tensor, copies: int = 1) -> Tensor:
    """Repeats each row `copies` times, and puts the copies in `order`, which is a permutation."""
    output: Tensor = _Gather.apply(rows, order, copies)
    return output


class _Gather(torch.autograd.Function):
    """Gathers in the backward pass too.

    That of `index_select` adds atomically, which on a device is slow, and rounds in an order that
    varies.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.copies = copies
        return rows.index_select(0, order // copies if copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, inverse(*ctx.saved_tensors))
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None

"""Implements the portable kernels that treat each token alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = nn.functional.rms_norm(hidden.float(), weight.shape, weight.float(), eps)
    return normed.to(hidden.dtype)


def gated_norm(hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = nn.functional.rms_norm(hidden.float(), weight.shape, weight.float(), eps)
    return (normed * nn.functional.silu(gate.float())).to(hidden.dtype)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """Returns silu(gate) * up. Without `up`, it splits `gate` into the two."""
    if up is None:
        gate, up = gate.chunk(2, -1)
    return nn.functional.silu(gate) * up


def rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates [tokens, heads, dim]. `cos` and `sin` are [tokens, rotated dim]: a half, twice."""
    half = cos.shape[-1] // 2
    first, second, unrotated = heads.tensor_split([half, 2 * half], -1)
    cos, sin = cos[:, None, :half], sin[:, None, :half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], -1)


class Rotation(torch.autograd.Function):
    """Gives a fused rotary kernel its gradient, which is the rotation in the other direction."""

    @staticmethod
    def forward(
        ctx: Any,
        heads: Tensor,
        cos: Tensor,
        sin: Tensor,
        rotate: Callable[[Tensor, Tensor, Tensor, int], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.rotate = rotate
        return rotate(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.rotate(grad, *ctx.saved_tensors, -1), None, None, None

"""Implements the portable kernels that treat each token alone."""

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

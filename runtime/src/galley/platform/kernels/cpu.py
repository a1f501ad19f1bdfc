"""Implements float32 kernels that read memory less often than autograd would, and keep less."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from galley.platform.kernels.blocked_attention import BlockedAttention
from galley.platform.kernels.cpu_matmul import fast_linear
from galley.platform.kernels.experts import sequential_linear
from galley.platform.kernels.pointwise import Rotation
from galley.platform.kernels.segments import Segments
from galley.platform.kernels.table import Kernel


def _normed(hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    hidden = hidden.contiguous()
    squares = hidden * hidden  # vector_norm would save a pass, with ten times the rounding error
    scale = squares.sum(-1, keepdim=True).div_(hidden.shape[-1]).add_(eps).rsqrt_()
    return torch.mul(hidden, scale, out=squares).mul_(weight), scale


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, scale = _normed(hidden, weight, eps)
        ctx.save_for_backward(hidden, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale = ctx.saved_tensors
        product = (grad * hidden).reshape(-1, len(weight))
        along = (product @ weight).view_as(scale) * scale.square() / len(weight)
        hidden_grad = (grad * weight).addcmul_(hidden, along, value=-1).mul_(scale)
        return hidden_grad, scale.flatten() @ product, None


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not torch.is_grad_enabled():
        return _normed(hidden, weight, eps)[0]
    output: Tensor = _Norm.apply(hidden, weight, eps)
    return output


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half = cos.shape[-1] // 2
    sizes = [half, half, heads.shape[-1] - 2 * half]
    cos = torch.nn.functional.pad(cos, (0, sizes[2]), value=1.0) if sizes[2] else cos
    heads = heads.contiguous()
    output, sin = heads * cos[:, None], sin[:, None, :half]
    (first, second, _), (to_first, to_second, _) = heads.split(sizes, -1), output.split(sizes, -1)
    to_first.addcmul_(second, sin, value=-direction)
    to_second.addcmul_(first, sin, value=direction)
    return output


def rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _rotated(heads, cos, sin, 1)
    output: Tensor = Rotation.apply(heads, cos, sin, _rotated)
    return output


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = torch.ops.aten.silu_backward(grad, gate).mul_(up)
        return gate_grad, silu(gate).mul_(grad)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, -1)
    if not torch.is_grad_enabled():
        return silu(gate).mul_(up)
    output: Tensor = _Swiglu.apply(gate, up)
    return output


class FlashAttention(BlockedAttention):
    """Attends by torch's flash kernel for CPUs, which never holds all the scores."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        has_one_width = value.shape[-1] == query.shape[-1]  # the kernel takes nothing else
        attend = super().__call__ if has_one_width else BlockedAttention()
        return attend(query, key, value, segments, scale)

    def block_forward(
        self, block: Sequence[Tensor], is_causal: bool, mask: Tensor | None, scale: float
    ) -> Sequence[Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return tuple(kernel(*block, 0.0, is_causal, attn_mask=mask, scale=scale))

    def block_backward(
        self, block: Sequence[Tensor], is_causal: bool, mask: Tensor | None, scale: float
    ) -> Sequence[Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        # A thread takes all the work of a sequence's key head, and a shared prefix is one sequence.
        # With keys of its own for each query head, the work divides more evenly.
        grad, query, key, value, *results = block
        sharing = query.shape[1] // key.shape[1]
        repeated = (x.repeat_interleave(sharing, 1) for x in (key, value))
        of_query, *of_repeated = kernel(
            grad, query, *repeated, *results, 0.0, is_causal, attn_mask=mask, scale=scale
        )
        return of_query, *(x.unflatten(1, (-1, sharing)).sum(2) for x in of_repeated)


KERNELS = {
    "attention": Kernel("torch's flash attention, on blocks of segments", FlashAttention()),
    "experts": Kernel("one product an expert", partial(sequential_linear, linear=fast_linear)),
    "norm": Kernel("in place", rms_norm),
    "rotary": Kernel("in place", rotary),
    "swiglu": Kernel("in place", swiglu),
}

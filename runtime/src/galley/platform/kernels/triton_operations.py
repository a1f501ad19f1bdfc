"""Makes the head, SwiGLU and the rotary embedding out of Galley's Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from galley.platform.kernels import triton_kernels
from galley.platform.kernels.head import ChunkedHead, GradientTerms, HeadTask
from galley.platform.kernels.pointwise import Rotation


class TritonHead(ChunkedHead):
    """Reads a chunk once in each pass, and leaves the products to cuBLAS."""

    def softmax_sums(self, logits: Tensor, temperature: float, sums: Tensor) -> None:
        triton_kernels.softmax_sums(sums, logits, 1 / temperature)

    def to_gradient(self, logits: Tensor, temperature: float, terms: GradientTerms) -> None:
        largest, constant, slope, at_target, columns = terms
        slope = torch.zeros_like(constant) if slope is None else slope
        by_row = (term.contiguous() for term in (largest, constant, slope, at_target, columns))
        triton_kernels.logit_gradient(logits, 1 / temperature, *by_row)

    def weight_gradient(
        self, task: HeadTask, total: Tensor | None, grad: Tensor, rows: Tensor
    ) -> Tensor:
        if total is None:
            return torch.mm(grad.T, rows, out_dtype=torch.float32)
        return torch.addmm(total, grad.T, rows, out_dtype=torch.float32, out=total)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    output: Tensor = _Swiglu.apply(gate, up)
    return output


def rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    output: Tensor = Rotation.apply(heads, cos, sin, _rotated)
    return output


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up)
        gates, ups = _as_matrices(gate, up)
        output = gate.new_empty(*gate.shape[:-1], gates.shape[1])
        triton_kernels.swiglu(output.view(gates.shape), gates, ups)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        gate, up = ctx.saved_tensors
        of_gate, of_up = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
        gates, ups = _as_matrices(gate, up)
        grads = grad.contiguous().view(gates.shape)
        triton_kernels.swiglu_gradient(_as_matrices(of_gate, of_up), grads, gates, ups)
        return of_gate, of_up


def _as_matrices(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns gate and up with one row for each token. Without `up`, they are `gate`'s halves."""
    gates = _with_dense_rows(gate.reshape(-1, gate.shape[-1]))
    if up is None:
        gates, ups = gates.chunk(2, 1)
        return gates, ups
    return gates, _with_dense_rows(up.reshape(gates.shape))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    output = heads.new_empty(heads.shape)
    # A kernel checks no bounds, so angles for another number of tokens must raise here.
    cos, sin = (_with_dense_rows(angles).expand(len(heads), -1) for angles in (cos, sin))
    triton_kernels.rotary(output, _with_dense_rows(heads), cos, sin, float(direction))
    return output


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

"""Calls fla_npu's causal convolution, whose own wrapper has no gradient for a packed row."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fla_npu.ops.ascendc import npu_causal_conv1d, npu_causal_conv1d_bwd
from galley.platform.kernels.convolution import initial_states, packed_convolution
from galley.platform.kernels.segments import Segments

TAPS = (2, 3, 4)
CHANNEL_MULTIPLE = 16


def convolution(
    row: Tensor,
    weight: Tensor,
    segments: Segments,
    silu: bool = False,
    initial: Tensor | None = None,
) -> Tensor:
    channels, taps = weight.shape
    if taps not in TAPS or channels % CHANNEL_MULTIPLE:
        return packed_convolution(row, weight, segments, silu, initial)
    if initial is None:
        initial = initial_states(row, taps, segments)
    if initial is None:
        initial = row.new_zeros(len(segments.lengths), channels, taps)
    by_channel_last = (x.contiguous() for x in (row, weight.T.to(row.dtype), initial.mT))
    bounds = list(accumulate(segments.lengths, initial=0))
    output: Tensor = _Convolution.apply(*by_channel_last, bounds, silu)
    return output


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, row: Tensor, weight: Tensor, initial: Tensor, bounds: list[int], silu: bool
    ) -> Tensor:
        # This operator takes one input fewer than the backward one, and overwrites them.
        states = initial[:, 1:].clone(memory_format=torch.contiguous_format)
        # Its own SiLU would not leave the sums, which the backward operator needs.
        sums: Tensor = npu_causal_conv1d(
            row,
            weight,
            None,
            states,
            query_start_loc=bounds,
            cache_indices=list(range(len(states))),
            initial_state_mode=[1] * len(states),
        )
        ctx.save_for_backward(row, sums if silu else None, weight, initial)
        ctx.bounds = bounds
        return nn.functional.silu(sums) if silu else sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        row, sums, weight, initial = ctx.saved_tensors
        row_grad, weight_grad, _, initial_grad = npu_causal_conv1d_bwd(
            row,
            sums,
            weight,
            grad.contiguous(),
            initial,
            query_start_loc=ctx.bounds,
            activation=int(sums is not None),
            input_layout="TND",
        )
        # The operator's result starts as uninitialised memory, and no token reads the oldest input.
        initial_grad[:, 0].zero_()
        return row_grad, weight_grad, initial_grad, None, None

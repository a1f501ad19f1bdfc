"""The short convolution of flash-linear-attention 0.6. A state is [sequences, channels, taps]."""

from itertools import pairwise

import torch
from fla.ops.gated_delta_rule import check_chunks
from fla.recordable import launch
from torch.nn.functional import silu

from strict_device.kernels import kernel
from strict_device.state import require


def causal_conv1d(x, weight, *, initial_state, activation, cu_seqlens, chunk_indices=None):
    check_chunks(cu_seqlens, chunk_indices)
    return causal_conv1d_kernel(
        x, weight, initial_state, activation, cu_seqlens, chunk_indices
    ), None


def causal_conv1d_update(x, cache, *, weight, activation):
    require(cache.is_contiguous(), "the library would update a copy of a strided cache")
    require(cache.shape == (len(x), *weight.shape), "a state has one input for each tap")
    return launch(causal_conv1d_update_kernel, x, cache, x, weight, activation), cache


@kernel
def causal_conv1d_kernel(x, weight, initial_state, activation, cu_seqlens, chunk_indices):
    bounds = cu_seqlens.tolist()
    require(x.shape == (1, bounds[-1], len(weight)), "the batch is one packed row")
    shape = (len(bounds) - 1, *weight.shape)
    states = x.new_zeros(shape) if initial_state is None else initial_state
    require(states.shape == shape, "a state has one input for each tap")
    outputs = [
        _convolved(torch.cat([state[:, 1:], x[0, start:end].T], 1), weight, activation).T
        for state, (start, end) in zip(states, pairwise(bounds), strict=True)
    ]
    return torch.cat(outputs)[None]


def causal_conv1d_update_kernel(cache, x, weight, activation):
    cache.copy_(torch.cat([cache[..., 1:], x[..., None]], -1))
    return _convolved(cache, weight, activation)[..., 0]


def _convolved(inputs, weight, activation):
    require(activation in (None, "silu", "swish"), "the activation is SiLU or none")
    output = torch.conv1d(inputs.float(), weight[:, None].float(), groups=len(weight))
    return (silu(output) if activation else output).to(inputs.dtype)

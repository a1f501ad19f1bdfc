"""The causal convolution of fla_npu 26.6 on a packed row. Its tensors end with the channels."""

from itertools import pairwise

import torch
from torch.nn.functional import silu

from strict_device.kernels import kernel
from strict_device.state import require


@kernel
def npu_causal_conv1d(
    x, weight, bias, conv_states, *, query_start_loc, cache_indices, initial_state_mode
):
    _check(x, weight, conv_states, query_start_loc)
    require(bias is None and set(initial_state_mode) == {1}, "the stand-in has no other form")
    require(conv_states.shape[1:] == (len(weight) - 1, x.shape[1]), "a state has taps - 1 inputs")
    output = _sums(x, weight, conv_states[cache_indices], query_start_loc).to(x.dtype)
    conv_states.fill_(torch.nan)  # the real one leaves the final states there
    return output


@kernel
def npu_causal_conv1d_bwd(
    x, y, weight, dy, initial_state, *, query_start_loc, activation, input_layout
):
    _check(x, weight, initial_state, query_start_loc)
    require(input_layout == "TND" and dy.shape == x.shape, "a packed row's layout is TND")
    require(initial_state.shape == (len(query_start_loc) - 1, *weight.shape), "a state is [B,W,D]")
    require(y is not None or not activation, "an activation needs its input, y")
    with torch.enable_grad():
        dy = dy.float()
        if activation:
            y = y.detach().float().requires_grad_()
            (dy,) = torch.autograd.grad(silu(y), y, dy)
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, initial_state)]
        sums = _sums(leaves[0], leaves[1], leaves[2][:, 1:], query_start_loc)
        dx, dw, dh0 = torch.autograd.grad(sums, leaves, dy)
    return dx, dw, dy.sum(0).to(x.dtype), dh0


def _check(x, weight, states, bounds):
    require(x.dtype == weight.dtype == states.dtype != torch.float32, "all share a 16-bit dtype")
    require(2 <= len(weight) <= 4, "there are 2 to 4 taps")
    require(x.ndim == 2 and x.shape[1] % 16 == 0, "the channels are a multiple of 16")
    require((bounds[0], bounds[-1]) == (0, len(x)), "query_start_loc spans the row")


def _sums(x, weight, states, bounds):
    runs = zip(states, pairwise(bounds), strict=True)
    inputs = (torch.cat([state, x[start:end]]).float().T for state, (start, end) in runs)
    taps = weight.T[:, None].float()
    return torch.cat([torch.conv1d(run, taps, groups=len(taps)).T for run in inputs])

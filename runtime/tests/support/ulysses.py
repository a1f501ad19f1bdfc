"""Compares UlyssesMixer with PackedMixer on a worker. A case is a function and its shapes."""

from unittest.mock import patch

import torch
import torch.distributed as dist

from galley.packing.mixer import PackedMixer
from galley.packing.ulysses import UlyssesMixer
from galley.platform.kernels.segments import Segments

RANKS, TOKENS = 4, 24


def attention(heads, key_heads):
    def run(mixer, *columns):
        return mixer.attend(0, *columns, 0.3)

    return run, [(n, 8) for n in (heads, key_heads, key_heads)], []


def gated_delta_net(key_heads, heads):
    def run(mixer, qkv, step, beta, conv_weight, a_log, dt_bias):
        weights = {"conv_weight": conv_weight, "a_log": a_log, "dt_bias": dt_bias}
        return mixer.gated_delta_net(0, qkv, step, beta, **weights, key_dim=8, value_dim=6)

    channels = 2 * 8 * key_heads + 6 * heads
    return run, [(channels,), (heads,), (heads,)], [(channels, 4), (heads,), (heads,)]


def convolution(channels):
    return lambda mixer, *tensors: mixer.convolve(0, *tensors), [(channels,)], [(channels, 4)]


def delta_rule(heads):
    def run(mixer, query, key, value, decay, beta):
        return mixer.delta_rule(0, query, key / 4, value, -decay.abs(), beta.sigmoid())

    return run, [(heads, 8), (heads, 8), (heads, 6), (heads,), (heads,)], []


def compare(case, worker):
    """Checks values and gradients, and returns the all-to-alls of the two passes."""
    run, columns, weights = case()
    torch.manual_seed(0)
    shapes = [*((TOKENS, *shape) for shape in columns), *weights]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    segments = Segments((7, 1, 2, 5, 4, 5), (None, 0, 1, 2, 0, None))
    whole = run(PackedMixer(worker.platform, segments), *inputs)
    mix = torch.randn_like(whole)
    expected = torch.autograd.grad(whole, inputs, mix)

    def own(row):
        return row.chunk(RANKS)[dist.get_rank()]

    mixer = UlyssesMixer(worker.platform, segments, None, dist.group.WORLD)
    with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        part = run(mixer, *map(own, inputs[: len(columns)]), *inputs[len(columns) :])
        forward = exchange.call_count
        actual = [x.contiguous() for x in torch.autograd.grad(part, inputs, own(mix))]
    for gradient in actual:
        dist.all_reduce(gradient)
    torch.testing.assert_close([part, *actual], [own(whole), *expected], rtol=1e-4, atol=1e-5)
    return forward, exchange.call_count - forward

import torch

from galley.platform.kernels.recurrent import packed_convolution, packed_delta_rule
from galley.platform.kernels.segments import Segments

SEGMENTS = Segments((130, 2, 65, 1, 1, 3, 2), (None, 0, 0, None, 3, 3, None))


def sequences():
    """Each segment's places, and those of its whole sequence."""
    places = torch.arange(sum(SEGMENTS.lengths)).split(SEGMENTS.lengths)
    for own, parent in zip(places, SEGMENTS.parents, strict=True):
        yield own, own if parent is None else torch.cat([places[parent], own])


def assert_same_values_and_gradients(actual, expected, inputs):
    mix = torch.randn_like(actual)
    ours, theirs = (
        [out, *torch.autograd.grad((out * mix).sum(), inputs)] for out in (actual, expected)
    )
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).abs().max() < 1e-5 * b.abs().max()


def test_delta_rule_equals_the_float64_recurrence():
    torch.manual_seed(0)
    tokens = sum(SEGMENTS.lengths)
    query, key = torch.nn.functional.normalize(torch.randn(2, tokens, 3, 8), dim=-1)
    inputs = [
        query,
        key,
        torch.randn(tokens, 3, 5),
        -0.05 * torch.rand(tokens, 3),
        torch.rand(tokens, 3),
    ]
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    expected = []
    for own, whole in sequences():
        state, outputs = torch.zeros(3, 8, 5, dtype=torch.float64), []
        for q, k, v, decay, beta in zip(
            *(tensor[whole].double() for tensor in inputs), strict=True
        ):
            state = state * decay.exp()[:, None, None]
            error = v - torch.einsum("hk,hkv->hv", k, state)
            state = state + torch.einsum("hk,hv,h->hkv", k, error, beta)
            outputs.append(torch.einsum("hk,hkv->hv", q, state))
        expected += outputs[-len(own) :]
    actual, _ = packed_delta_rule(*inputs, SEGMENTS)
    assert_same_values_and_gradients(actual, torch.stack(expected), inputs)


def test_convolution_equals_conv1d_on_each_sequence():
    torch.manual_seed(0)
    row = torch.randn(sum(SEGMENTS.lengths), 6, requires_grad=True)
    weight = torch.randn(6, 4, requires_grad=True)
    expected = [
        torch.conv1d(row[whole].T, weight[:, None], padding=3, groups=6).T[: len(whole)][
            -len(own) :
        ]
        for own, whole in sequences()
    ]
    actual = packed_convolution(row, weight, SEGMENTS)
    assert_same_values_and_gradients(actual, torch.cat(expected), [row, weight])

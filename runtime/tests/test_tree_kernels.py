import pytest
import torch

from galley.platform.kernels.blocked_attention import BlockedAttention
from galley.platform.kernels.convolution import (
    convolution_step,
    final_states,
    initial_states,
    packed_convolution,
)
from galley.platform.kernels.cpu import FlashAttention
from galley.platform.kernels.recurrent import (
    blocked_delta_rule,
    delta_rule_by_level,
    packed_delta_rule,
)
from galley.platform.kernels.segments import Segments
from galley.platform.kernels.state_tokens import StateTokens

SEGMENTS = Segments(
    (130, 2, 1, 1, 70, 3, 65, 64, 1, 1, 3, 2), (None, 0, 1, 2, 3, 3, 1, 0, None, 8, 8, None)
)


def sequences():
    """Each segment's places, and those of its whole sequence."""
    places = torch.arange(sum(SEGMENTS.lengths)).split(SEGMENTS.lengths)
    wholes = []
    for own, parent in zip(places, SEGMENTS.parents, strict=True):
        wholes.append(own if parent is None else torch.cat([wholes[parent], own]))
    return zip(places, wholes, strict=True)


def assert_same_values_and_gradients(actual, expected, inputs):
    mix = torch.randn_like(actual)
    ours, theirs = (
        [out, *torch.autograd.grad((out * mix).sum(), inputs)] for out in (actual, expected)
    )
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).abs().max() < 1e-5 * b.abs().max()


def through_state_tokens(columns, sequences, initial, needs_states):
    row = StateTokens(columns, sequences, initial, needs_states)
    lengths = tuple(row.bounds.diff().tolist())
    return row.results(
        packed_delta_rule(*row.columns, Segments(lengths, (None,) * len(lengths)))[0]
    )


@pytest.mark.parametrize("kernel", [blocked_delta_rule, through_state_tokens])
def test_delta_rule_equals_the_float64_recurrence(kernel):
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
    actual, _ = delta_rule_by_level(kernel, *inputs, SEGMENTS)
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


def test_a_segment_inherits_the_last_inputs_of_all_its_ancestors():
    row = torch.arange(1.0, sum(SEGMENTS.lengths) + 1)[:, None]
    before = [[0.0] * 4 + row[whole[: -len(own)], 0].tolist() for own, whole in sequences()]
    assert initial_states(row, 4, SEGMENTS)[:, 0].tolist() == [inputs[-4:] for inputs in before]


@pytest.mark.parametrize("has_state", [False, True])
def test_a_convolution_from_states_equals_its_steps(has_state):
    torch.manual_seed(0)
    segments = Segments((1, 6, 2, 3, 4), (None,) * 5)
    row, weight, states = torch.randn(16, 6), torch.randn(6, 4), torch.randn(5, 6, 4) * has_state
    initial = states.clone() if has_state else None
    stepped = [
        convolution_step(token[None], weight, state[None], silu=True)
        for run, state in zip(row.split(segments.lengths), states, strict=True)
        for token in run
    ]
    actual = packed_convolution(row, weight, segments, True, initial)
    torch.testing.assert_close(actual, torch.cat(stepped))
    assert torch.equal(final_states(row, 4, segments, initial), states)


@pytest.mark.parametrize("kernel", [BlockedAttention, FlashAttention])
def test_attention_equals_torchs_on_each_sequence(kernel):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(SEGMENTS.lengths), n, 8, requires_grad=True) for n in (4, 2, 2)]
    expected = [
        torch.nn.functional.scaled_dot_product_attention(
            *(x[whole].double().transpose(0, 1) for x in inputs),
            is_causal=True,
            scale=0.4,
            enable_gqa=True,
        ).transpose(0, 1)[-len(own) :]
        for own, whole in sequences()
    ]
    assert_same_values_and_gradients(kernel()(*inputs, SEGMENTS, 0.4), torch.cat(expected), inputs)


def test_kernel_calls_follow_the_depth_and_not_the_number_of_segments():
    def calls(trees):
        lengths, parents = [], []
        for root in range(0, 5 * trees, 5):
            lengths += [40 + root % 3, 7, 1 + root % 4, 3, 9]
            parents += [None, root, root + 1, root + 1, root]
        segments, heads = Segments(lengths, parents), torch.randn(3, sum(lengths), 2, 8)
        with torch.profiler.profile() as profile:
            FlashAttention()(*heads, segments, 1.0)
            packed_delta_rule(*heads, *-torch.rand(2, sum(lengths), 2), segments)
        counts = {event.key: event.count for event in profile.key_averages()}
        kernels = ("_scaled_dot_product_flash_attention_for_cpu", "linalg_solve_triangular")
        return [counts[f"aten::{name}"] for name in kernels]

    assert calls(4) == calls(100) == [4, 3]

import pytest
import torch

from galley.ops.verify.reference import make_samples
from galley.packing import log_probs
from galley.packing.batch import pack
from galley.packing.microbatches import plan_microbatches
from galley.plan.memory import LOGIT_COPIES
from galley.platform.cpu import CpuPlatform
from support.memory import TensorPeak


def test_a_prompt_is_stored_once_and_positions_continue_it():
    samples = make_samples([3], [3, 1, 2])
    batch = pack(samples)
    first, _, third = (sample.response.tolist() for sample in samples)
    assert batch.tokens.tolist() == [*samples[0].prompt, *first[:2], third[0]]
    assert batch.segments.positions.tolist() == [0, 1, 2, 3, 4, 3]
    assert batch.segments.parents == (None, 0, 0)


@pytest.mark.parametrize("budget", [1, 50, 75, 128, 10_000])
def test_microbatches_hold_each_sample_once_within_the_budget(budget):
    samples = make_samples()
    for packing in (False, True):
        (parts,) = plan_microbatches(samples, budget, packing=packing)
        assert sorted(i for part in parts for i in part) == list(range(12))
    for part in parts:
        batch = pack([samples[i] for i in part])
        assert len(batch.tokens) <= budget or len(batch.segments.lengths) <= 2


def test_a_group_is_split_only_when_it_does_not_fit_or_is_several_ranks_work():
    samples = make_samples([40], [31, 31, 31, 31])
    assert plan_microbatches(samples, 160, packing=True) == [[[0, 1, 2, 3]]]
    assert plan_microbatches(samples, 100, packing=True) == [[[0, 2], [1, 3]]]
    assert plan_microbatches(samples, 130, packing=True) == [[[0, 2], [1, 3]]], "evenly"
    assert plan_microbatches(samples, 160, packing=True, ranks=2) == [[[0, 2]], [[1, 3]]]
    two_groups = make_samples([40, 40], [31, 31, 31, 31])
    plan = plan_microbatches(two_groups, 999, packing=True, ranks=3)
    assert [len(samples) for (samples,) in plan] == [4, 4, 0], "halves would be slower"


def test_evening_adds_no_padding():
    samples = make_samples([1000, 1000, 100, 100], [1])
    assert plan_microbatches(samples, 2000, packing=False) == [[[0, 1], [2, 3]]]


@pytest.mark.parametrize("packing", [False, True])
def test_microbatches_are_even_and_fill_a_pipeline(packing):
    samples = make_samples([10] * 12, [11])

    def sizes(budget, **options):
        return [len(p) for p in plan_microbatches(samples, budget, packing=packing, **options)[0]]

    assert sizes(220) == [6, 6]
    assert sizes(1000) == [12]
    assert sizes(1000, min_count=4) == [3, 3, 3, 3]
    assert sizes(1000, min_count=20) == [1] * 12


def test_ranks_get_nearly_equal_tokens_in_equally_many_microbatches():
    samples = make_samples(range(5, 200, 5), [3, 20])
    plan = plan_microbatches(samples, 300, packing=True, ranks=4, count_multiple=3)
    assert sorted(i for share in plan for part in share for i in part) == list(range(len(samples)))
    assert {len(share) for share in plan} == {6}
    tokens = [sum(pack([samples[i] for i in part]).real.sum() for part in share) for share in plan]
    assert max(tokens) < 1.05 * min(tokens)


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("scale", [1, 30])
def test_chunked_log_probs_equal_plain_ones_in_value_and_gradient(scale, truncated, monkeypatch):
    monkeypatch.setattr(log_probs, "HOST_LOGIT_CHUNK", 101 * 7)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(23, 8) * scale).requires_grad_(), torch.randn(101, 8)
    weight.requires_grad_()
    targets, mix = torch.randint(101, (23,)), torch.randn(2, 23)
    support = torch.randint(1, 30, (23,)) if truncated else None

    logits = hidden.double() @ weight.double().T / 0.7
    if truncated:
        outside = logits.argsort(descending=True).argsort() >= support[:, None]
        outside[range(23), targets] = False
        logits = logits.masked_fill(outside, -1e9)
    distribution = torch.distributions.Categorical(logits=logits)
    expected = torch.stack([distribution.log_prob(targets), distribution.entropy()])
    actual = torch.stack(
        log_probs.token_log_probs(CpuPlatform(), hidden, weight, targets, support, 0.7)
    )

    def with_gradients(values):
        return [values, *torch.autograd.grad((values * mix).sum(), [hidden, weight])]

    for ours, theirs in zip(with_gradients(actual), with_gradients(expected), strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


def test_no_tokens_by_vocabulary_matrix_is_held(monkeypatch):
    monkeypatch.setattr(log_probs, "HOST_LOGIT_CHUNK", chunk := 100 * 3000)
    hidden, weight = torch.randn(1050, 4, requires_grad=True), torch.randn(3000, 4)
    targets = torch.randint(300, (1050,))
    with TensorPeak() as memory:
        chosen, _ = log_probs.token_log_probs(CpuPlatform(), hidden, weight, targets, None, 1)
        between_passes = memory.now
        chosen.sum().backward()
    assert between_passes < 1.1 * 4 * chunk
    assert memory.peak < 1.1 * 4 * chunk * LOGIT_COPIES

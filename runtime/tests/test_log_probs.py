from functools import partial

import pytest
import torch

from galley.packing import log_probs
from galley.plan import pass_memory
from galley.platform.cpu import CpuPlatform
from support.memory import TensorPeak
from support.models import start_trainer
from support.sharded_head import on_own_shard


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("scale", [1, 30])
def test_chunked_log_probs_equal_plain_ones_in_value_and_gradient(scale, truncated, monkeypatch):
    monkeypatch.setattr(pass_memory, "HOST_LOGIT_CHUNK", 101 * 7)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(15, 8) * scale).requires_grad_(), torch.randn(101, 8)
    weight.requires_grad_()
    targets, mix = torch.randint(101, (23,)), torch.randn(2, 23)
    sources = torch.randint(15, (23,))
    support = torch.randint(1, 30, (23,)) if truncated else None

    logits = hidden[sources].double() @ weight.double().T / 0.7
    if truncated:
        outside = logits.argsort(descending=True).argsort() >= support[:, None]
        outside[range(23), targets] = False
        logits = logits.masked_fill(outside, -1e9)
    distribution = torch.distributions.Categorical(logits=logits)
    expected = torch.stack([distribution.log_prob(targets), distribution.entropy()])
    actual = torch.stack(
        log_probs.token_log_probs(CpuPlatform(), hidden, weight, sources, targets, support, 0.7)
    )

    def with_gradients(values):
        return [values, *torch.autograd.grad((values * mix).sum(), [hidden, weight])]

    for ours, theirs in zip(with_gradients(actual), with_gradients(expected), strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


@pytest.mark.slow
def test_truncation_on_two_shards_equals_that_on_the_whole_vocabulary(checkpoint):
    workers, _ = start_trainer(checkpoint, devices=2)
    torch.manual_seed(0)
    hidden, weight = torch.randn(9, 8, requires_grad=True), torch.randn(60, 8, requires_grad=True)
    sources, targets, mix = torch.randint(9, (14,)), torch.randint(50, (14,)), torch.randn(2, 14)
    cutoffs = log_probs.Cutoff(5, 1.0), log_probs.Cutoff(None, 0.8)
    for support in (torch.randint(1, 50, (14,)), *cutoffs):
        arguments = sources, targets, support, 0.7
        whole = torch.stack(
            log_probs.token_log_probs(CpuPlatform(), hidden, weight[:50], *arguments)
        )
        expected = whole, whole, *torch.autograd.grad(whole, [hidden, weight], mix)
        ranks = workers.call("scoring", partial(on_own_shard, hidden, weight, mix, arguments, 50))
        values, of_hidden, of_weight = zip(*ranks, strict=True)
        torch.testing.assert_close((*values, sum(of_hidden), torch.cat(of_weight)), expected)


def test_a_batch_without_targets_has_gradients_of_zero():
    hidden, weight = torch.ones(3, 4, requires_grad=True), torch.ones(9, 4, requires_grad=True)
    none = torch.zeros(0, dtype=torch.long)
    chosen, _ = log_probs.token_log_probs(CpuPlatform(), hidden, weight, none, none, none, 1)
    chosen.sum().backward()
    assert not hidden.grad.any()
    assert not weight.grad.any()


def test_no_tokens_by_vocabulary_matrix_is_held(monkeypatch):
    monkeypatch.setattr(pass_memory, "HOST_LOGIT_CHUNK", chunk := 100 * 3000)
    hidden, weight = torch.randn(1050, 4, requires_grad=True), torch.randn(3000, 4)
    targets = torch.randint(300, (1050,))
    sources = torch.arange(1050)
    with TensorPeak() as memory:
        chosen, _ = log_probs.token_log_probs(
            CpuPlatform(), hidden, weight, sources, targets, None, 1
        )
        between_passes = memory.now
        chosen.sum().backward()
    assert between_passes < 1.1 * 4 * chunk
    assert memory.peak < 1.1 * chunk * (4 + pass_memory.BLOCK_BYTES_PER_LOGIT)


def test_a_shared_row_is_not_copied_for_all_its_targets_at_once(monkeypatch):
    monkeypatch.setattr(pass_memory, "HOST_LOGIT_CHUNK", 100 * 8)
    hidden, weight = torch.randn(10, 512, requires_grad=True), torch.randn(8, 512)
    sources, targets = torch.randint(8, (2, 5000))
    with TensorPeak() as memory:
        chosen, _ = log_probs.token_log_probs(
            CpuPlatform(), hidden, weight, sources, targets, None, 1
        )
        chosen.sum().backward()
    assert memory.peak < 0.1 * 4 * 5000 * 512

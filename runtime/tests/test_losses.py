"""Each loss against its formula, written out a token at a time in float64, and against TRL."""

import math
import statistics
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
import torch

from galley.algorithms.advantages import gae, group_advantages, shape_rewards
from galley.algorithms.losses import (
    LikelihoodLoss,
    PolicyLoss,
    PolicyTarget,
    PreferenceLoss,
    UpdateSize,
    ValueLoss,
    ValueTarget,
)
from galley.ops.verify.reference import make_samples, plain_gradients, worst_relative_error
from galley.recipe.algorithms import Dpo, Grpo
from galley.trainer.loss import TokenOutputs
from support.models import start_trainer

LENGTHS = (1, 2, 30, 60)
TOKENS = sum(LENGTHS)
TRL_BOUNDS = {"vllm_importance_sampling_clip_min": None, "vllm_importance_sampling_clip_max": 1.2}


def random_rows(scale=1.0):
    return [scale * torch.randn(length) for length in LENGTHS]


def assert_matches(loss, formula, outputs, entropy=None):
    """Whole, and as the sum of two micro-batches."""
    inputs = [outputs, entropy or random_rows()]
    exact = [[row.double().requires_grad_() for row in rows] for rows in inputs]
    expected = formula(*exact)
    for parts in ([[0, 1, 2, 3]], [[2, 3], [0, 1]]):
        ours = [[row.clone().requires_grad_() for row in rows] for rows in inputs]
        actual = 0
        for part in parts:
            columns = (torch.cat([rows[index] for index in part]) for rows in ours)
            actual += loss.select(part)(TokenOutputs(*columns, tuple(LENGTHS[i] for i in part)))[
                "loss"
            ]
        assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
        gradients = [
            torch.cat(
                torch.autograd.grad(total, [*a, *b], retain_graph=True, materialize_grads=True)
            )
            for total, (a, b) in ((actual, ours), (expected, exact))
        ]
        assert (gradients[0] - gradients[1]).abs().max() < 1e-5 * gradients[1].abs().max()


@pytest.mark.parametrize("normalization", ["token", "sequence", "constant"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"clip": 0.1, "clip_high": 0.28, "dual_clip": 1.5},
        {"ratio": "sequence", "clip": 0.05},
        {"importance_cap": 1.2, "entropy_coef": 0.3, "kl_coef": 0.2},
    ],
    ids=str,
)
def test_policy_loss(keys, normalization):
    torch.manual_seed(0)
    s = Grpo(epochs=2, loss_normalization=normalization, **keys)
    now, advantages = random_rows(), random_rows()
    old, reference, sampled = (
        [a + b for a, b in zip(now, random_rows(0.5), strict=True)] for _ in range(3)
    )

    def formula(log_probs, entropy):
        total = 0
        for i, length in enumerate(LENGTHS):
            for t in range(length):
                advantage, gaps = advantages[i][t].item(), log_probs[i] - old[i].double()
                ratio = (gaps.mean() if s.ratio == "sequence" else gaps[t]).exp()
                if advantage > 0:
                    ratio = min(ratio, 1 + (s.clip_high or s.clip))
                else:
                    ratio = min(max(ratio, 1 - s.clip), s.dual_clip or math.inf)
                weight = (
                    min(math.exp(old[i][t] - sampled[i][t]), s.importance_cap)
                    if s.importance_cap
                    else 1
                )
                gap = reference[i][t].double() - log_probs[i][t]
                term = -weight * advantage * ratio + s.kl_coef * (gap.exp() - gap - 1)
                count = {"token": TOKENS, "sequence": 4 * length, "constant": 4 * 64}[normalization]
                total = total + (term - s.entropy_coef * entropy[i][t]) / count
        return total

    targets = list(map(PolicyTarget, advantages, old, reference, sampled))
    assert_matches(PolicyLoss(targets, s, UpdateSize(TOKENS, 4, 64)), formula, now)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"correction": "tis", "importance_cap": 1.3},
        {"correction": "icepop"},
        {"correction": "icepop", "importance_floor": 0.8, "importance_cap": 1.5},
        {"correction": "cispo"},
        {"correction": "dppo"},
        {"correction": "dppo", "dppo_divergence": "kl"},
        {"correction": "dppo", "dppo_threshold": 0.05, "importance_cap": 3.0},
        {"correction": "bypass"},
        {"correction": "none"},
    ],
    ids=str,
)
def test_corrections_for_stale_samples(keys):
    torch.manual_seed(0)
    name, advantages = keys.get("correction", "tis"), random_rows()
    now, old, sampled = ([torch.rand(n).square().log() for n in LENGTHS] for _ in range(3))
    cap, flagged = keys.get("importance_cap", {"tis": 2, "dppo": math.inf}.get(name, 5)), []

    def clipped(ratio, advantage):
        return -advantage * (min(ratio, 1.2) if advantage > 0 else max(ratio, 0.8))

    def term(log_p, before, q, advantage):
        p = log_p.exp().item()
        if name in ("none", "bypass"):
            return clipped(log_p.exp() / (q if name == "bypass" else before), advantage)
        if name in ("tis", "icepop"):
            w, floor = before / q, keys.get("importance_floor", 0.5)
            flagged.append(w > cap or (name == "icepop" and w < floor))
            w = min(w, cap) if name == "tis" else w * (floor <= w <= cap)
            return w * clipped(log_p.exp() / before, advantage)
        if "dppo_divergence" in keys:
            is_far = q * math.log(q / p) + (1 - q) * math.log((1 - q) / (1 - p)) > 0.05
        else:
            is_far = name == "dppo" and abs(p - q) > keys.get("dppo_threshold", 0.2)
        is_masked = is_far and (p > q) == (advantage > 0)
        flagged.append(is_masked or p / q > cap)
        return -(not is_masked) * min(p / q, cap) * advantage * log_p

    def formula(log_probs, _):
        others = [torch.cat(rows).double().exp().tolist() for rows in (old, sampled)]
        return (
            sum(map(term, torch.cat(log_probs), *others, torch.cat(advantages).tolist())) / TOKENS
        )

    targets = [
        PolicyTarget(a, o, None, q) for a, o, q in zip(advantages, old, sampled, strict=True)
    ]
    loss = PolicyLoss(targets, Grpo(epochs=2, **keys), UpdateSize(TOKENS, 4, 64), False)
    assert_matches(loss, formula, now)
    if flagged:
        reported = loss(TokenOutputs(torch.cat(now), torch.cat(now), LENGTHS))["corrected_fraction"]
        assert 0 < reported.item() == pytest.approx(statistics.fmean(flagged))


@pytest.mark.parametrize("clip", [None, 0.2])
def test_value_loss(clip):
    torch.manual_seed(0)
    values, returns, old = random_rows(), random_rows(), random_rows()

    def formula(rows, _):
        total = 0
        for value, target, before in zip(
            *(torch.cat(r).double() for r in (rows, returns, old)), strict=True
        ):
            held = value if clip is None else before + max(min(value - before, clip), -clip)
            total = total + max((value - target) ** 2, (held - target) ** 2) / 2 / TOKENS
        return total

    assert_matches(ValueLoss(list(map(ValueTarget, returns, old)), clip, TOKENS), formula, values)


@pytest.mark.parametrize("keys", [{}, {"label_smoothing": 0.2}, {"loss": "ipo"}], ids=str)
def test_preference_loss(keys):
    torch.manual_seed(0)
    settings, reference = Dpo(beta=0.3, **keys), [0.5, -1.0, 2.0, 3.0]

    def formula(rows, _):
        total = 0
        for better, worse in ((0, 1), (2, 3)):
            up, down = (rows[i].sum() - reference[i] for i in (better, worse))
            if settings.loss == "ipo":
                total = total + (up / LENGTHS[better] - down / LENGTHS[worse] - 1 / 0.6) ** 2
            else:
                p, flipped = 1 / (1 + (-0.3 * (up - down)).exp()), settings.label_smoothing
                total = total - (1 - flipped) * p.log() - flipped * (1 - p).log()
        return total / 2

    assert_matches(PreferenceLoss(reference, settings, 2), formula, random_rows())


def test_likelihood_loss():
    torch.manual_seed(0)
    assert_matches(
        LikelihoodLoss([None] * 4, TOKENS), lambda r, _: -torch.cat(r).mean(), random_rows()
    )


@pytest.mark.parametrize(
    ("baseline", "normalize"),
    [
        *product(["group_mean", "leave_one_out"], ["group", "batch", "none"]),
        *product(["batch_mean", "none"], ["batch", "none"]),
    ],
)
def test_advantages(baseline, normalize):
    groups, expected = [[1.0, 0.0, 0.25, 3.0], [2.0, 2.0, -1.0, 0.5]], []
    batch = groups[0] + groups[1]
    for group in groups:
        for index, reward in enumerate(group):
            peers = {
                "group_mean": group,
                "leave_one_out": group[:index] + group[index + 1 :],
                "batch_mean": batch,
            }
            spread = (
                1
                if normalize == "none"
                else statistics.stdev(group if normalize == "group" else batch) + 1e-6
            )
            expected.append(
                max(-1.5, min(1.5, (reward - statistics.mean(peers.get(baseline, [0]))) / spread))
            )
    settings = Grpo(baseline=baseline, normalize=normalize, advantage_clip=1.5)
    actual = group_advantages(torch.tensor(groups, dtype=torch.float64), settings)
    assert actual.flatten().tolist() == pytest.approx(expected, rel=1e-12)


def test_equal_rewards_give_exactly_zero_and_one_outlier_stays_bounded():
    rewards = torch.tensor([[0.1] * 8, [0.35] * 7 + [0.0]], dtype=torch.float64)
    equal, outlier = group_advantages(rewards, Grpo(baseline="leave_one_out"))
    assert not equal.any()
    assert outlier.abs().max() == pytest.approx(math.sqrt(8), rel=1e-4)


def test_overlong_penalty_and_reward_clip():
    settings = Grpo(overlong_tokens=4, overlong_penalty=2.0, reward_clip=5.0)
    rewards, lengths = torch.tensor([9.0, 1, 1, 1, 1]), torch.tensor([3, 6, 7, 10, 30])
    assert shape_rewards(rewards, lengths, settings, 10).tolist() == [5, 1, 0.5, -1, -1]


def test_gae_steps_over_masked_tokens(checkpoint):
    """The trainer returns scored tokens alone, so a masked one is neither a step nor a discount."""
    samples = make_samples([3], [9, 4])
    values = start_trainer(checkpoint)[1].score(samples).outputs
    assert [len(row) for row in values] == [s.loss_mask.sum() for s in samples] != [9, 4]
    rewards = [torch.randn_like(row) for row in values]
    for reward, value, actual in zip(rewards, values, gae(rewards, values, 0.9, 0.5), strict=True):
        steps = zip(reward.tolist(), pairwise([*value.tolist(), 0]), strict=True)
        deltas = [r + 0.9 * following - now for r, (now, following) in steps]
        expected = [sum(0.45**k * d for k, d in enumerate(deltas[t:])) for t in range(len(deltas))]
        assert actual.tolist() == pytest.approx(expected, rel=1e-9)


def unmasked_samples():
    return [replace(s, loss_mask=np.ones_like(s.loss_mask)) for s in make_samples((5, 9), (3, 12))]


def padded(rows, side="right"):
    return torch.nn.utils.rnn.pad_sequence(
        list(map(torch.as_tensor, rows)), True, padding_side=side
    )


def trl_arguments(tmp_path):
    return {
        "output_dir": str(tmp_path),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "per_device_train_batch_size": 4,
        "model_init_kwargs": {"dtype": "float32"},
    }


def assert_equals_trl(checkpoint, samples, loss, peer, batch):
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1
    expected = peer.compute_loss(peer.model, batch)
    expected.backward()
    _, trainer = start_trainer(checkpoint, tokens_per_microbatch=10)
    assert trainer.accumulate(samples, loss).sums["loss"] == pytest.approx(
        expected.item(), rel=1e-4
    )
    assert worst_relative_error(trainer.gradients(), plain_gradients(peer.model)) < 1e-4


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"loss_type": "dapo"}, {}),
        ({"loss_type": "dr_grpo"}, {"loss_normalization": "constant"}),
        (
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
            {"loss_normalization": "sequence", "ratio": "sequence"},
        ),
        (
            {"vllm_importance_sampling_mode": "token_truncate", **TRL_BOUNDS},
            {"correction": "tis", "importance_cap": 1.2},
        ),
        (
            {"vllm_importance_sampling_mode": "token_mask", **TRL_BOUNDS}
            | {"vllm_importance_sampling_clip_min": 0.7},
            {"correction": "icepop", "importance_floor": 0.7, "importance_cap": 1.2},
        ),
        (
            {"loss_type": "cispo", "epsilon_high": 1.2},
            {"correction": "cispo", "importance_cap": 1.2, "clip_high": None},
        ),
        ({"loss_type": "dapo"}, {"correction": "bypass"}),
    ],
    ids=["dapo", "dr_grpo", "gspo", "tis", "icepop", "cispo", "bypass"],
)
def test_grpo_equals_trl(theirs, ours, checkpoint, tmp_path):
    import datasets
    import trl

    samples, advantages = unmasked_samples(), torch.tensor([1.0, -1.0, -0.5, 2.0])
    torch.manual_seed(0)
    now = start_trainer(checkpoint)[1].score(samples).outputs
    old, reference, sampled = ([r + 0.3 * torch.randn_like(r) for r in now] for _ in range(3))
    per_token = [a.repeat(len(row)) for a, row in zip(advantages, now, strict=True)]
    targets = list(map(PolicyTarget, per_token, old, reference, sampled))
    settings = Grpo(epochs=2, kl_coef=0.1, **{"clip_high": 0.28, **ours})
    loss = PolicyLoss(targets, settings, UpdateSize(30, 4, 16))
    config = trl.GRPOConfig(
        **trl_arguments(tmp_path),
        **{"epsilon_high": 0.28, **theirs},
        num_generations=2,
        max_completion_length=16,
        beta=0.1,
        use_bias_correction_kl=False,
    )
    rows = datasets.Dataset.from_list([{"prompt": "a"}] * 4)
    peer = trl.GRPOTrainer(str(checkpoint), lambda **kwargs: [0.0], config, train_dataset=rows)
    peer.use_vllm = "vllm_importance_sampling_mode" in theirs  # only then does its loss correct
    batch = {
        "prompt_ids": padded([s.prompt for s in samples], "left"),
        "prompt_mask": padded([[1] * len(s.prompt) for s in samples], "left"),
        "completion_ids": padded([s.response for s in samples]),
        "completion_mask": padded([s.loss_mask for s in samples]).long(),
        "advantages": advantages,
        "old_per_token_logps": padded(old if settings.needs_old_policy else sampled),
        "sampling_per_token_logps": padded(sampled),
        "ref_per_token_logps": padded(reference),
        "num_items_in_batch": torch.tensor(30),
    }
    assert_equals_trl(checkpoint, samples, loss, peer, batch)


@pytest.mark.parametrize("kind", ["sigmoid", "ipo"])
def test_dpo_equals_trl(kind, checkpoint, tmp_path):
    import datasets
    import trl

    samples, reference = unmasked_samples(), [-17.0, -70.0, -21.0, -66.0]
    config = trl.DPOConfig(**trl_arguments(tmp_path), beta=0.3, loss_type=[kind])
    rows = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 4)
    peer = trl.DPOTrainer(str(checkpoint), args=config, train_dataset=rows)
    peer.precompute_ref_logps = True
    ordered = samples[0::2] + samples[1::2]
    batch = {
        "input_ids": padded([[*s.prompt, *s.response] for s in ordered]),
        "attention_mask": padded([[1] * (len(s.prompt) + len(s.response)) for s in ordered]),
        "completion_mask": padded([[0] * len(s.prompt) + [1] * len(s.response) for s in ordered]),
        "ref_chosen_logps": torch.tensor(reference[0::2]),
        "ref_rejected_logps": torch.tensor(reference[1::2]),
    }
    assert_equals_trl(
        checkpoint, samples, PreferenceLoss(reference, Dpo(beta=0.3, loss=kind), 2), peer, batch
    )

import math
import statistics

import numpy as np
import pytest
import torch

import galley
from galley.algorithms.advantages import group_advantages
from galley.algorithms.grpo import Grpo
from galley.algorithms.mismatch import sampler_mismatch
from galley.family.discovery import installed_families
from galley.rollout.sampler import Trajectory
from galley.run.job import open_job
from galley.trainer.driver import Trainer
from galley.verify.reference import plain_gradients, plain_model, worst_relative_error
from support.models import padded_log_probs
from support.runs import SMALL, small_recipe, train

REWARDS = SMALL[0].removesuffix("varied")


@pytest.mark.parametrize("leave_one_out", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_advantages_equal_their_definition(leave_one_out, normalize):
    rewards = [1.0, 0.0, 0.25, 3.0]
    expected = []
    for index, reward in enumerate(rewards):
        others = rewards[:index] + rewards[index + 1 :] if leave_one_out else rewards
        spread = statistics.stdev(rewards) + 1e-6 if normalize else 1
        expected.append((reward - statistics.mean(others)) / spread)
    groups = torch.tensor([rewards], dtype=torch.float64)
    actual = group_advantages(groups, leave_one_out=leave_one_out, normalize=normalize)
    assert actual[0].tolist() == pytest.approx(expected, rel=1e-12)


def test_equal_rewards_give_exactly_zero_and_one_outlier_stays_bounded():
    rewards = torch.tensor([[0.1] * 7 + [0.1], [0.35] * 7 + [0.0]], dtype=torch.float64)
    equal, outlier = group_advantages(rewards, leave_one_out=True, normalize=True)
    assert not equal.any()
    assert outlier.abs().max() == pytest.approx(math.sqrt(8), rel=1e-4)


@pytest.fixture
def calls(monkeypatch):
    """Each pass of any trainer as (role, kind, samples), and the gradient before each step."""
    passes, gradients = [], []
    compute, step = Trainer._compute, Trainer.step

    def watched_compute(self, samples, loss):
        if samples:
            passes.append((self.role, "train" if loss else "score", len(samples)))
        return compute(self, samples, loss)

    def watched_step(self, lr):
        gradients.append(self.gradients())
        return step(self, lr)

    monkeypatch.setattr(Trainer, "_compute", watched_compute)
    monkeypatch.setattr(Trainer, "step", watched_step)
    return passes, gradients


def test_skipping_groups_leaves_the_gradient_unchanged(checkpoint, calls, tmp_path):
    overrides = [f"model.path={checkpoint}", "model.trim=null", "rollout.prompts_per_step=8"]
    recipe = small_recipe(tmp_path, *overrides, REWARDS + "varied_for_even_rows")
    with open_job(recipe, tmp_path) as job:
        grpo = Grpo(job)
        rollout = grpo._rollouts.collect(1)
        skipped = grpo.update(rollout, 1, 1e-3)["train/skipped_groups"]

    model, rewards = plain_model(checkpoint), rollout.rewards
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    log_probs = padded_log_probs(model, rollout.trajectories)
    terms = [-a * row for a, row in zip(advantages.flatten(), log_probs, strict=True)]
    torch.cat(terms).mean().backward()
    passes, gradients = calls
    assert 0 < skipped < 1
    assert passes == [("policy", "train", round(32 * (1 - skipped)))]
    assert worst_relative_error(gradients[0], plain_gradients(model)) < 1e-4


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], [("policy", "train", 16)]),
        ([REWARDS + "constant"], [("policy", "score", 16)]),
        (
            [REWARDS + "constant", "algorithm.kl_coef=0.1"],
            [("reference", "score", 16), ("policy", "train", 16)],
        ),
        (
            ["algorithm.epochs=2", "algorithm.minibatches=2"],
            [("policy", "score", 16)] + [("policy", "train", 8)] * 4,
        ),
    ],
)
def test_a_step_makes_only_the_passes_that_it_needs(overrides, expected, calls, tmp_path):
    metrics = train(tmp_path, "run.steps=1", *overrides).metrics[-1]
    assert calls[0] == expected
    assert metrics["train/max_logprob_error"] < 2e-5
    assert metrics["train/token_mult_prob_error"] == pytest.approx(1, abs=1e-5)


def test_later_updates_of_a_rollout_are_clipped(tmp_path):
    metrics = train(tmp_path, "run.steps=1", "algorithm.epochs=4", "optimizer.lr=0.01").metrics
    assert metrics[-1]["train/clip_fraction"] > 0.1


def test_kl_starts_at_zero_and_grows(tmp_path):
    first, second, _ = (m["train/kl"] for m in train(tmp_path, "algorithm.kl_coef=0.1").metrics[1:])
    assert first < 1e-10
    assert second > 1e-4


def test_mismatch_follows_its_formulas_and_raises_the_alarm(caplog):
    trajectory = Trajectory(
        prompt=(1,),
        response=np.array([5, 6, 7]),
        loss_mask=np.array([True, False, True]),
        request=0,
        index=0,
        log_probs=np.array([-1, -9, -2], dtype=np.float32),
        stop_reason="length",
        policy_version=0,
    )
    metrics = sampler_mismatch([trajectory], [torch.tensor([-0.75, -2.5])], torch.float32)
    assert metrics == pytest.approx(
        {
            "train/gen_kl_error": (math.exp(0.25) - 1.25 + math.exp(-0.5) - 0.5) / 2,
            "train/token_mult_prob_error": (math.exp(0.25) + math.exp(0.5)) / 2,
            "train/max_logprob_error": 0.5,
            "train/mismatch_alarm": 1,
        }
    )
    assert "Sampler and trainer disagree" in caplog.text


def test_a_rollout_from_stale_weights_raises_the_alarm(tmp_path):
    with open_job(small_recipe(tmp_path), tmp_path / "base") as job:
        grpo = Grpo(job)
        rollout = grpo._rollouts.collect(1)
        alarms = [grpo.update(rollout, step, 1e-3)["train/mismatch_alarm"] for step in (1, 2)]
    assert alarms == [0, 1]


@pytest.mark.parametrize("family", installed_families())
def test_tiny_learns_from_chance(family, tmp_path):
    metrics = galley.train(galley.load_recipe(f"{family}/tiny", [f"run.dir={tmp_path}"])).metrics
    assert metrics[0]["val/accuracy"] <= 0.15
    assert metrics[-1]["val/accuracy"] >= 0.8

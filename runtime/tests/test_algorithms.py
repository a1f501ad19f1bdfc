import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import galley
from galley.algorithms import grpo, ppo
from galley.family.discovery import installed_families
from galley.ops.evaluate import evaluate_recipe
from galley.ops.verify.reference import (
    plain_gradients,
    plain_model,
    plain_model_of,
    worst_relative_error,
)
from galley.rollout.mismatch import log_prob_gaps, mismatch_metrics
from galley.rollout.weight_sync import WeightSync
from galley.run.folder import RunFolder
from galley.sampler.base import Trajectory
from galley.trainer.trainer import Trainer
from support.models import padded_log_probs
from support.runs import REWARDS, SMALL, exported, small_recipe, train
from support.sessions import open_session, perform, trainers_of


@pytest.fixture
def calls(monkeypatch):
    """Each pass of any trainer as (role, kind, samples), and the gradient before each step."""
    passes, gradients = [], []
    compute, step = Trainer._compute, Trainer.step

    def watched_compute(self, tree, loss, *rest):
        if tree.samples:
            passes.append((self.role, "train" if loss else "score", len(tree.samples)))
        return compute(self, tree, loss, *rest)

    def watched_step(self, lr):
        gradients.append(self.gradients())
        return step(self, lr)

    monkeypatch.setattr(Trainer, "_compute", watched_compute)
    monkeypatch.setattr(Trainer, "step", watched_step)
    return passes, gradients


def test_skipping_groups_leaves_the_gradient_unchanged(checkpoint, calls, tmp_path):
    overrides = [f"model.path={checkpoint}", "model.trim=null", "rollout.prompts_per_step=8"]
    recipe = small_recipe(tmp_path, *overrides, REWARDS + "varied_for_even_rows")
    with open_session(recipe, tmp_path) as session:
        rollout = session.sample()
        skipped = perform(session, grpo.update, rollout)["train/skipped_groups"]

    model, rewards = plain_model(checkpoint), rollout.rewards
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    log_probs = padded_log_probs(model, rollout.samples)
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


def test_mismatch_follows_its_formulas_and_raises_the_alarm():
    trajectory = Trajectory(
        prompt=(1,),
        response=np.array([5, 6, 7]),
        loss_mask=np.array([True, False, True]),
        log_probs=np.array([-1, -9, -2], dtype=np.float32),
        stop_reason="length",
        policy_versions=np.zeros(3, int),
    )
    gaps = log_prob_gaps([trajectory], [torch.tensor([-0.75, -2.5])])
    metrics = mismatch_metrics(gaps, torch.float32)
    assert metrics == pytest.approx(
        {
            "train/gen_kl_error": (math.exp(0.25) - 1.25 + math.exp(-0.5) - 0.5) / 2,
            "train/token_mult_prob_error": (math.exp(0.25) + math.exp(0.5)) / 2,
            "train/max_logprob_error": 0.5,
            "train/mismatch_alarm": 1,
        }
    )


@pytest.mark.slow
def test_a_mismatch_outside_a_run_is_a_warning(tmp_path, caplog):
    with open_session(small_recipe(tmp_path), tmp_path / "base") as session:
        session.score([replace(s, log_probs=s.log_probs - 1) for s in session.sample().samples])
    assert "token_mult_prob_error is 2.718" in caplog.text


def test_a_rollout_from_stale_weights_raises_the_alarm(tmp_path, monkeypatch):
    with open_session(small_recipe(tmp_path), tmp_path / "base") as session:
        rollout = session.sample()
        # The sampler is not told of the first update, as if a weight sync had failed.
        monkeypatch.setattr(WeightSync, "note_update", lambda self: None)
        alarms = [perform(session, grpo.update, rollout)["train/mismatch_alarm"] for _ in range(2)]
    assert alarms == [0, 1]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param(
            family,
            name,
            marks=[pytest.mark.full]
            * (family == "qwen2_5" or (name != "tiny" and family != "qwen3")),
        )
        for family in installed_families()
        for name in ("tiny", "tiny-ppo", "tiny-dpo", "tiny-sft")
    ]
    + [pytest.param("qwen3_8", "tiny-moe", marks=pytest.mark.full)],
)
@pytest.mark.slow
def test_tiny_recipes_learn(family, name, tmp_path):
    first, *_, last = galley.train(
        galley.load_recipe(f"{family}/{name}", [f"run.dir={tmp_path}"])
    ).metrics
    if name == "tiny-sft":
        assert last["val/loss"] < first["val/loss"] / 5
    else:
        assert first["val/accuracy"] <= (0.5 if name == "tiny-dpo" else 0.15)
        assert last["val/accuracy"] >= 0.8


def test_dynamic_sampling_replaces_groups_up_to_its_bound(calls, tmp_path):
    def step(name, reward, settings):
        overrides = [REWARDS + reward, f"algorithm.dynamic_sampling={settings}", "run.steps=1"]
        metrics = train(tmp_path / name, *overrides).metrics[-1]
        return metrics["train/sampled_groups"], metrics["train/kept_groups"]

    sampled, kept = step("half", "varied_for_even_rows", "{max_rounds: 9}")
    assert 4 < sampled < 36
    assert (kept, calls[0]) == (4, [("policy", "train", 16)])
    assert step("equal", "constant", "{max_rounds: 3}") == (12, 0)
    assert step("easy", "hashed", "{max_rounds: 2, max_reward: 0.01}") == (8, 0)
    assert step("hard", "hashed", "{max_rounds: 2, min_reward: 0.99}") == (8, 0)


def test_masked_overlong_answers_leave_the_loss_and_its_count(checkpoint, calls, tmp_path):
    overrides = [
        f"model.path={checkpoint}",
        "algorithm.mask_overlong=true",
        "rollout.max_new_tokens=90",
    ]
    with open_session(small_recipe(tmp_path, *overrides), tmp_path / "base") as session:
        rollout = session.sample()
        perform(session, grpo.update, rollout)
    model, rewards = plain_model(checkpoint), rollout.rewards
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    rows = zip(
        advantages.flatten(),
        padded_log_probs(model, rollout.samples),
        rollout.samples,
        strict=True,
    )
    terms = [-advantage * row for advantage, row, t in rows if t.stop_reason == "stop"]
    torch.cat(terms).mean().backward()
    assert 0 < len(terms) < 16
    assert worst_relative_error(calls[1][0], plain_gradients(model)) < 1e-4


def test_a_ppo_step_equals_its_definition(checkpoint, calls, tmp_path):
    keys = (
        "algorithm={name: ppo, kl_coef: 0.3, gamma: 0.9, gae_lambda: 0.8, critic_warmup_steps: 1}"
    )
    with open_session(
        small_recipe(tmp_path, f"model.path={checkpoint}", keys, "optimizer.lr=1e-2"),
        tmp_path / "base",
    ) as session:
        policy, critic = trainers_of(session)["policy"], trainers_of(session)["critic"]
        assert "train/grad_norm" not in perform(session, ppo.train_step)
        torch.testing.assert_close(
            policy.weights(), dict(plain_model(checkpoint).named_parameters())
        )
        perform(session, ppo.train_step, step=2)
        actor, valuer = plain_model(checkpoint), plain_model_of(critic.spec.source)
        actor.load_state_dict(policy.weights(), strict=False)
        valuer.load_state_dict(critic.weights())
        rollout = session.sample()
        perform(session, ppo.update, rollout, step=3)

    reference = padded_log_probs(plain_model(checkpoint), rollout.samples)
    log_probs, advantages, errors = padded_log_probs(actor, rollout.samples), [], []
    for t, score, ours, theirs in zip(
        rollout.samples, rollout.rewards.flatten(), log_probs, reference, strict=True
    ):
        states = [torch.tensor([[*t.prompt, *t.response[:i]]]) for i in range(len(t.response))]
        values = [valuer(state).logits[0, -1, 0].double() for state in states]
        rewards, known = (-0.3 * (ours - theirs)).tolist(), [*(v.item() for v in values), 0.0]
        rewards[-1] += score.item()
        deltas = [r + 0.9 * known[i + 1] - known[i] for i, r in enumerate(rewards)]
        for i, value in enumerate(values):
            advantages.append(sum(0.72**k * delta for k, delta in enumerate(deltas[i:])))
            errors.append((value - (advantages[-1] + known[i])) ** 2 / 2)
    advantages = torch.tensor(advantages, dtype=torch.float64)
    whitened = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
    (torch.stack(errors).mean() - (whitened * torch.cat(log_probs)).mean()).backward()
    assert worst_relative_error(calls[1][-2], plain_gradients(valuer)) < 1e-4
    assert worst_relative_error(calls[1][-1], plain_gradients(actor)) < 1e-4


def test_dpo_scores_its_reference_once_and_keeps_no_second_model(calls, tmp_path):
    def run(steps):
        calls[0].clear()
        keys = [
            f"run.dir={tmp_path}",
            f"run.steps={steps}",
            "validation.rows=5",
            "algorithm.rows_per_step=3",
        ]
        return galley.train(galley.load_recipe("qwen3/tiny-dpo", keys)).metrics

    run(2)
    validation, trained = ("policy", "score", 10), ("policy", "train", 6)
    assert calls[0] == [
        validation,
        *[("policy", "score", 6)] * 2,
        validation,
        trained,
        trained,
        validation,
    ]
    last = run(3)[-1]
    assert calls[0] == [("policy", "score", 6), trained, validation]
    folder = RunFolder(tmp_path)
    assert evaluate_recipe(folder.read_recipe(), folder)["val/margin"] == pytest.approx(
        last["val/margin"], abs=1e-5
    )


@pytest.mark.parametrize("name", ["ppo", "dpo", "sft"])
def test_each_algorithm_resumes_exactly(name, tmp_path):
    def run(folder, steps):
        keys = [f"run.dir={tmp_path / folder}", f"run.steps={steps}", "data.validation=null"]
        keys += ["data.train=[{source: first_digit, weight: 2}, {source: addition}]"]
        keys += SMALL[:4] * (name == "ppo")
        return exported(galley.train(galley.load_recipe(f"qwen3/tiny-{name}", keys)))

    run("resumed", 3)
    torch.testing.assert_close(run("resumed", 5), run("unbroken", 5), rtol=0, atol=0)

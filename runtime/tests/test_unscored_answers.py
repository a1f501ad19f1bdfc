"""What GRPO and PPO learn from answers that have no score."""

import math
from dataclasses import replace
from importlib.metadata import distribution
from itertools import product
from statistics import fmean

import pytest
import torch

import galley
from galley.algorithms import grpo, ppo
from galley.algorithms.advantages import group_advantages
from galley.journal import read_journal
from galley.ops.verify.reference import worst_relative_error
from galley.recipe.algorithms import Grpo
from galley.rewards.results import RewardResult
from galley.trainer.trainer import Trainer
from support.runs import REWARDS, small_recipe, train, without_timing
from support.sessions import open_session, perform, trainers_of

ADVANTAGES = [
    *product(["group_mean", "leave_one_out"], ["group", "batch", "none"]),
    *product(["batch_mean", "none"], ["batch", "none"]),
]
CUT_OFF = [REWARDS + "below_zero", "reward.require_stop=true", "rollout.max_new_tokens=60"]
LEARNERS = {"grpo": grpo, "ppo": ppo}
UNFINISHED = RewardResult(correct=False, is_unfinished=True)


@pytest.mark.parametrize(("baseline", "normalize"), ADVANTAGES)
def test_advantages_are_those_of_the_group_without_its_left_out_answers(baseline, normalize):
    settings = Grpo(baseline=baseline, normalize=normalize)
    rewards = torch.tensor([[1, math.nan, -2, 3], [math.nan, 2, 2, 0.5]], dtype=torch.float64)
    known, advantages = rewards.isfinite(), group_advantages(rewards, settings)
    expected = group_advantages(rewards[known].view(2, 3), settings)
    torch.testing.assert_close(advantages[known].view(2, 3), expected)
    assert not advantages[~known].any()
    few = torch.tensor([[math.nan, math.nan], [math.nan, 4]], dtype=torch.float64)
    assert group_advantages(few, settings).tolist() == [[0, 0], [0, 4 * (baseline == "none")]]


@pytest.mark.parametrize(
    "algorithm", ["{loss_normalization: sequence, entropy_coef: 0.1}", "{name: ppo, kl_coef: 0.1}"]
)
def test_a_failed_answer_changes_no_gradient(algorithm, tmp_path, monkeypatch):
    gradients, step = [], Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda self, lr: (gradients.append(self.gradients()), step(self, 0.0))[1]
    )
    with open_session(
        small_recipe(tmp_path, f"algorithm={algorithm}"), tmp_path / "base"
    ) as session:
        learner = LEARNERS[session.recipe.algorithm.name]
        rollout = session.sample()
        failed = RewardResult(failure="raised")
        episodes = [
            e if i % 4 else replace(e, reward=failed) for i, e in enumerate(rollout.episodes)
        ]
        with_failures = replace(rollout, episodes=episodes)
        without = replace(rollout, episodes=[e for e in episodes if not e.reward.failure])
        perform(session, learner.update, with_failures)
        perform(session, learner.update, replace(without, group_size=3))
    half = len(gradients) // 2
    for ours, expected in zip(gradients[:half], gradients[half:], strict=True):
        assert any(gradient.any() for gradient in expected.values())
        assert worst_relative_error(ours, expected) < 1e-4


@pytest.mark.parametrize(
    "keys",
    [
        ["algorithm={overlong_tokens: 60, overlong_penalty: 9}"],
        ["algorithm={baseline: none, normalize: none, overlong_tokens: 60, overlong_penalty: 9}"],
        ["algorithm={name: ppo, gae_lambda: 1, kl_coef: 9, whiten_advantages: false}"],
    ],
)
def test_a_short_unfinished_answer_gains_on_no_scored_one(keys, tmp_path, monkeypatch):
    recipe = small_recipe(
        tmp_path, REWARDS + "below_zero", "rollout.max_new_tokens=60", "optimizer.lr=1e-2", *keys
    )
    with open_session(recipe, tmp_path / "base") as session:
        learner = LEARNERS[session.recipe.algorithm.name]
        perform(session, learner.train_step)  # so that there is a KL to pay
        rollout, given = session.sample(), []
        shortest = int(rollout.lengths.argmin())
        rollout.episodes[shortest] = replace(rollout.episodes[shortest], reward=UNFINISHED)
        monkeypatch.setattr(learner, "update_policy", lambda *args: given.append(args[2]) or {})
        critic = trainers_of(session).get("critic")
        values = critic.score(rollout.samples).outputs if critic else torch.zeros(16, 1)
        perform(session, learner.update, rollout, step=2)
    returns = {index: float(row[0] + values[index][0]) for index, row in given[0].items()}
    rivals = [value for index, value in returns.items() if critic or index // 4 == shortest // 4]
    assert returns[shortest] == pytest.approx(min(rivals))
    assert returns[shortest] < max(rivals)


@pytest.mark.slow
def test_unfinished_answers_are_logged_with_the_runs_lowest_reward_across_a_resume(tmp_path):
    keys = [*CUT_OFF, "logging.samples=16", "checkpoint.every=1"]
    whole = train(tmp_path / "whole", *keys)
    lowest = 0
    for step in whole.metrics[1:]:
        samples = read_journal(whole.run_dir / "samples.jsonl")
        samples = [s for s in samples if (s["step"], s["split"]) == (step["step"], "train")]
        lowest = min(lowest, *(s["reward"] for s in samples if s["stop_reason"] == "stop"))
        assert {s["reward"] for s in samples if s["stop_reason"] == "length"} == {lowest}
        assert step["train/reward"] == pytest.approx(fmean(s["reward"] for s in samples))
    assert not any(step["val/reward"] > -2 for step in whole.metrics if "val/reward" in step)
    for steps in (1, 2, 3):
        resumed = train(tmp_path / "resumed", *keys, f"run.steps={steps}")
    assert without_timing(resumed.metrics) == without_timing(whole.metrics)


@pytest.mark.parametrize(
    ("function", "algorithm"), [("fails_on_some", "{dynamic_sampling: {}}"), ("skips_some", "{}")]
)
def test_left_out_answers_are_in_no_mean(function, algorithm, tmp_path):
    keys = [f"algorithm={algorithm}", "logging.samples=64", "reward.max_failure_rate=1"]
    result = train(tmp_path, REWARDS + function, "run.steps=1", *keys)
    samples = read_journal(tmp_path / "samples.jsonl")
    rewards = [sample["reward"] for sample in samples if sample["split"] == "train"]
    known, step = [reward for reward in rewards if not math.isnan(reward)], result.metrics[-1]
    assert step["train/reward"] == pytest.approx(fmean(known))
    assert 0 < step["train/left_out"] == pytest.approx(1 - len(known) / len(rewards))
    assert not step["val/reward"] < 0.3
    assert step["train/grad_norm"] > 0


@pytest.mark.parametrize("algorithm", ["{name: grpo, kl_coef: 0.1}", "{name: ppo}"])
def test_a_step_whose_answers_are_all_left_out_learns_nothing(algorithm, tmp_path):
    keys = [f"algorithm={algorithm}", "reward.max_failure_rate=1", "run.steps=1"]
    step = train(tmp_path, REWARDS + "raises", *keys).metrics[-1]
    assert (step["train/left_out"], step["train/grad_norm"]) == (1, 0)
    assert math.isnan(step["train/reward"])


@pytest.mark.full
def test_a_reward_of_plus_or_minus_one_does_not_teach_empty_answers(tmp_path):
    template = distribution("trl").locate_file("trl/chat_templates/qwen3_5_think.jinja")
    data = ["data.train=addition", "data.validation=null"]
    base = train(tmp_path / "base", "run.steps=1").run_dir / "base"
    (base / "chat_template.jinja").write_text(template.read_text())
    keys = [f"model.path={base}", "data.columns.response=answer", "optimizer.lr=3e-3"]
    keys += ["run.steps=60", f"run.dir={tmp_path / 'warm'}"]
    warm = galley.train(galley.load_recipe("qwen3/tiny-sft", [*data, *keys])).model_dir
    keys = [
        f"model.path={warm}",
        REWARDS + "plus_or_minus_one",
        "rollout={prompts_per_step: 8, samples_per_prompt: 8, max_new_tokens: 16}",
        f"run={{steps: 30, dir: {tmp_path / 'run'}}}",
        "optimizer.lr=2e-4",  # at the recipe's rate, one lucky answer's update wrecks this model
    ]
    steps = galley.train(galley.load_recipe("qwen3/tiny", [*data, *keys])).metrics
    assert any(step["train/unfinished"] for step in steps)
    assert fmean(step["train/unfinished"] for step in steps[-5:]) < 0.2
    assert 5 < fmean(step["train/response_tokens"] for step in steps[-5:]) < 10

"""The scripts in examples/, against transformers' own model and the built-in GRPO."""

import ast
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import galley
from galley.journal import read_journal
from galley.ops.verify.reference import plain_gradients, plain_model, worst_relative_error
from galley.trainer.trainer import Trainer
from support.models import padded_log_probs

EXAMPLES = Path(__file__).parents[2] / "examples"
TP2_ON_RAY = ["trainer={backend: megatron, tp: 2}", "cluster={launcher: ray, devices_per_node: 2}"]
LAYOUTS = [
    pytest.param([], id="one rank"),
    pytest.param(TP2_ON_RAY, id="megatron tp2 on ray", marks=pytest.mark.slow),
]
# Unequal lengths, so that a wrong normalisation shows.
GRPO_KEYS = ["reward.function=hashed", "rollout.prompts_per_step=4", "rollout.max_new_tokens=40"]


@pytest.fixture
def updates(monkeypatch):
    """Each update's rollout, the weights before it, and its gradient."""
    seen, rollouts, sample, step = [], [], galley.Session.sample, Trainer.step

    def watched_sample(*arguments, **keywords):
        rollouts.append(sample(*arguments, **keywords))
        return rollouts[-1]

    def watched_step(self, lr):
        weights, gradient = self.weights(), self.gradients()
        seen.append(SimpleNamespace(rollout=rollouts[-1], weights=weights, gradient=gradient))
        return step(self, lr)

    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(galley.Session, "sample", watched_sample)
    monkeypatch.setattr(Trainer, "step", watched_step)
    return seen


def run_and_resume(script, folder, keys, updates, monkeypatch):
    """Runs one step, and then another in a new session, which must start where that one ended."""
    for steps in (1, 2):
        arguments = [f"run.dir={folder}", f"run.steps={steps}", "validation.rows=4", *keys]
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        if steps == 1:
            exported = load_file(folder / "model/model.safetensors")
    first, second = updates
    torch.testing.assert_close({n: second.weights[n] for n in exported}, exported, rtol=0, atol=0)
    assert first.rollout.episodes[0].messages[0] != second.rollout.episodes[0].messages[0]
    metrics = read_journal(folder / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    assert all("val/accuracy" in line for line in metrics)
    return metrics


def is_first_step(line):
    return (line["step"], line["split"]) == (1, "train")


def error_from_definition(update, folder, loss_of):
    model = plain_model(folder / "base")
    model.load_state_dict(update.weights, strict=False)
    loss_of(padded_log_probs(model, update.rollout.samples), update.rollout.rewards).backward()
    assert any(gradient.any() for gradient in update.gradient.values())
    return worst_relative_error(update.gradient, plain_gradients(model))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_grpo_by_hand_has_the_built_in_gradient(layout, updates, tmp_path, monkeypatch):
    def grpo(log_probs, rewards):
        centred = rewards - rewards.mean(1, keepdim=True)
        advantages = (centred / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
        return -torch.cat([a * row for a, row in zip(advantages, log_probs, strict=True)]).mean()

    folder = tmp_path / "by hand"
    metrics = run_and_resume("grpo.py", folder, [*GRPO_KEYS, *layout], updates, monkeypatch)
    assert updates[0].rollout.lengths.unique().numel() > 1
    for update in updates:
        assert error_from_definition(update, folder, grpo) < 1e-4

    keys = [*GRPO_KEYS, f"run.dir={tmp_path / 'built in'}", "run.steps=1", "validation.rows=4"]
    built_in = galley.train(galley.load_recipe("qwen3/tiny", keys)).metrics
    assert worst_relative_error(updates[0].gradient, updates[2].gradient) < 1e-4
    assert metrics[1].keys() ^ built_in[1].keys() == {
        "train/largest_advantage",
        "train/clip_fraction",
        "train/skipped_groups",
    }
    by_hand, expected = (
        [line["advantage"] for line in read_journal(run / "samples.jsonl") if is_first_step(line)]
        for run in (folder, tmp_path / "built in")
    )
    assert any(expected)
    assert by_hand == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rejection_sampling_imitates_the_right_answers(layout, updates, tmp_path, monkeypatch):
    def sft(log_probs, rewards):
        right = [row for row, r in zip(log_probs, rewards.flatten(), strict=True) if r == 1]
        return -torch.cat(right).mean()

    keys = ["rollout.samples_per_prompt=64", *layout]
    metrics = run_and_resume("rejection_sampling.py", tmp_path, keys, updates, monkeypatch)
    for update, line in zip(updates, metrics[1:], strict=True):
        assert error_from_definition(update, tmp_path, sft) < 1e-4
        assert line["train/accepted"] == (update.rollout.rewards == 1).sum()


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_is_short_and_uses_only_what_the_api_page_teaches(script):
    text, page = script.read_text(), (EXAMPLES.parent / "docs/api.md").read_text()
    assert len(text.splitlines()) < 60
    for node in ast.walk(ast.parse(text)):
        assert not isinstance(node, ast.ImportFrom)
        owner = ast.unparse(node.value) if isinstance(node, ast.Attribute) else None
        if owner in ("galley", "session", "rollout", "sample"):
            assert f"{owner}.{node.attr}" in page

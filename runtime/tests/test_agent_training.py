"""What is learnt from agents' episodes: the gradient in each layout, and a run that is killed."""

import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import galley
from galley.algorithms import grpo, ppo
from galley.journal import read_journal
from galley.ops.verify.reference import (
    plain_gradients,
    plain_model_of,
    plain_scores,
    worst_relative_error,
)
from galley.ops.verify.rehearsal import rehearse
from galley.ops.verify.scaled_down import scaled_down
from galley.rollout.episode_sampler import EpisodeSampler
from galley.run.inputs import open_source
from galley.trainer.trainer import Trainer
from support import agent_code
from support.agents import agent_recipe, call, respell, rigged_model
from support.chat import real_template
from support.ray_cluster import wait_for
from support.runs import without_timing
from support.sessions import open_session, perform, trainers_of

slow, full, vllm = pytest.mark.slow, pytest.mark.full, pytest.mark.vllm
CODE = f"{Path(agent_code.__file__)}:"
# Like Qwen3's, this template drops the thinking before a user's message, and so starts a sequence.
TEMPLATE = Path(agent_code.__file__).with_name("forgetful.jinja")
THOUGHT = "<think>\nHm.\n</think>\n\n"
TEXTS = [THOUGHT + call("add", a=2, b=3), THOUGHT + "yes", "no!", call("add", a=1)]
QUIZ = [f"agent.tools=[{CODE}add]", f"agent.environment={CODE}Quiz", "agent.max_turns=5"]
TP2_PP2_CP2 = "trainer={backend: megatron, tp: 2, pp: 2, cp: 2}"
VLLM = "rollout={engine: vllm, placement: split, devices: 1}"


@pytest.fixture
def turns(monkeypatch):
    """Lists the sampler's own replies for each episode, in the order in which episodes start."""
    found, start, sample = defaultdict(list), EpisodeSampler.__init__, EpisodeSampler._sample

    def started(self, *arguments):
        start(self, *arguments)
        found[self] = []

    async def sampled(self, *arguments):
        found[self].append(await sample(self, *arguments))
        return found[self][-1]

    monkeypatch.setattr(EpisodeSampler, "__init__", started)
    monkeypatch.setattr(EpisodeSampler, "_sample", sampled)
    return found.values()


@pytest.fixture
def gradients(monkeypatch):
    found, step = {}, Trainer.step

    def watched(self, lr):
        found[self.role] = self.gradients()
        return step(self, lr)

    monkeypatch.setattr(Trainer, "step", watched)
    return found


def quiz_recipe(family, folder, *keys):
    small = scaled_down(galley.load_recipe(f"{family}/tiny", ["model.trim=null", *keys]))
    model = open_source(small, folder / "model", revealing=True).folder
    # Rigged weights would round badly, so a third of the bytes, none of them ASCII, become texts.
    respell(model, {token: TEXTS[token % 4] + " " * (token - 94) for token in range(94, 188)})
    keys = [*keys, *QUIZ, f"data.chat_template={TEMPLATE}", "rollout.max_new_tokens=2"]
    keys += ["agent.max_tokens=2048"]  # the default would not fit SmolLM2's context
    return agent_recipe(model, folder / "run", *keys, "trainer.tokens_per_microbatch=512")


def one_by_one(source, episodes):
    """Returns transformers' model, and each episode's outputs from one pass for each turn."""
    model = plain_model_of(source)
    return model, [plain_scores(model, turns).outputs for turns in episodes]


@pytest.mark.parametrize(
    ("family", "devices", "keys"),
    [
        ("qwen3", 1, []),
        pytest.param("qwen3", 1, ["algorithm.loss_normalization=sequence"], marks=slow),
        pytest.param("qwen3_8", 1, [], marks=full),
        pytest.param("qwen3_8", 8, [TP2_PP2_CP2], marks=slow),
        pytest.param("qwen3_moe", 8, [TP2_PP2_CP2, "trainer.ep=2"], marks=full),
        pytest.param("smollm2", 2, ["cluster.launcher=ray"], marks=full),
        pytest.param("qwen3", 1, ["rollout.engine=vllm"], marks=vllm),
        pytest.param("qwen3_8", 9, [TP2_PP2_CP2, VLLM], marks=[vllm, full]),
    ],
)
def test_grpo_has_the_gradient_of_its_turns(family, devices, keys, turns, gradients, tmp_path):
    recipe = quiz_recipe(family, tmp_path, f"cluster.devices_per_node={devices}", *keys)
    with open_session(recipe, tmp_path) as session:
        rollout = session.sample()
        metrics = perform(session, grpo.update, rollout)
        model, log_probs = one_by_one(trainers_of(session)["policy"].spec.source, turns)

    assert len({len(episode.samples) for episode in rollout.episodes}) > 1
    assert any(episode.tool_calls for episode in rollout.episodes)
    assert not all(sample.loss_mask.all() for sample in rollout.samples)
    rewards = rollout.rewards
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    terms = [-a * row for a, row in zip(advantages.flatten(), log_probs, strict=True)]
    if recipe.algorithm.loss_normalization == "sequence":
        terms = [row.mean()[None] for row in terms]
    torch.cat(terms).mean().backward()
    error = worst_relative_error(gradients["policy"], plain_gradients(model))
    print(f"gradient error {error:.1e}, mismatch {metrics['train/max_logprob_error']:.1e}")
    assert error < 1e-4
    assert metrics["train/max_logprob_error"] < 2e-5


@slow
def test_gae_runs_through_an_episodes_sampled_tokens_alone(turns, gradients, tmp_path):
    algorithm = "algorithm={name: ppo, gamma: 0.9, gae_lambda: 0.8, whiten_advantages: false}"
    with open_session(quiz_recipe("qwen3", tmp_path, algorithm), tmp_path) as session:
        rollout = session.sample()
        perform(session, ppo.update, rollout)
        trainers = trainers_of(session)
        policy, log_probs = one_by_one(trainers["policy"].spec.source, turns)
        critic, values = one_by_one(trainers["critic"].spec.source, turns)

    advantages = []
    for row, reward in zip(values, rollout.rewards.flatten().tolist(), strict=True):
        value = [*row.tolist(), 0]
        errors = [0.9 * after - before for before, after in pairwise(value)]
        errors[-1] += reward
        advantages += [sum(0.72**k * e for k, e in enumerate(errors[t:])) for t in range(len(row))]
    advantages, values = torch.tensor(advantages), torch.cat(values)
    (-advantages * torch.cat(log_probs)).mean().backward()
    ((values - (advantages + values.detach())).square().mean() / 2).backward()
    assert len(rollout.samples) > len(rollout.episodes)
    assert worst_relative_error(gradients["policy"], plain_gradients(policy)) < 1e-4
    actual, expected = gradients["critic"], plain_gradients(critic)
    assert expected["lm_head.weight"].any()
    assert all(torch.allclose(actual[name], expected[name], atol=1e-5) for name in expected)


@slow
def test_a_template_that_rewrites_each_turn_gives_a_sequence_for_each(tmp_path):
    keys = [f"data.chat_template={real_template('qwen3.jinja')}", f"agent.tools=[{CODE}add]"]
    keys += ["data.chat_template_kwargs={enable_thinking: false}", "agent.max_turns=3"]
    model = rigged_model(tmp_path / "model", call("add", a=2, b=3))
    with open_session(agent_recipe(model, tmp_path / "run", *keys), tmp_path) as session:
        rollout = session.sample()
    assert rollout.episode_of == [number for number in range(8) for _ in range(3)]
    assert {sample.scored_tokens for sample in rollout.samples} == {1}
    first, _, last = rollout.episodes[0].samples
    assert rollout.lengths[0, 0] == len(last.prompt) + 1 - len(first.prompt)


@slow
def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    model = rigged_model(tmp_path / "model", call("draw"), "One.", "Two.")
    keys = [f"model.path={model}", f"agent.tools=[{CODE}draw]", "agent.max_turns=4"]
    keys += ["reward.function=hashed", "rollout={prompts_per_step: 3, samples_per_prompt: 4}"]
    keys += [
        "rollout.max_new_tokens=7",
        "data.validation=null",
        "checkpoint.every=2",
        "run.steps=8",
    ]
    keys += ["algorithm.importance_cap=2"]  # the sampler's rounding then reaches the weights
    keys += ["agent.max_stall_seconds=60"]  # a busy machine must not matter

    def start(folder):
        command = [sys.executable, "-m", "galley", "train", "qwen3/tiny", *keys]
        return subprocess.Popen([*command, f"run.dir={folder}"], stdout=subprocess.DEVNULL)

    killed, whole = tmp_path / "killed", tmp_path / "whole"
    driver = start(killed)
    wait_for(lambda: len(read_journal(killed / "metrics.jsonl")) >= 3, 200)
    everyone = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    driver.wait()
    assert not (killed / "model").exists()
    wait_for(lambda: not any(map(is_running, everyone)), 30)
    assert [start(folder).wait() for folder in (killed, whole)] == [0, 0]

    metrics, expected = (read_journal(folder / "metrics.jsonl") for folder in (killed, whole))
    assert without_timing(metrics) == without_timing(expected)
    assert all(step["train/tool_calls"] for step in metrics)
    assert (killed / "samples.jsonl").read_text() == (whole / "samples.jsonl").read_text()
    weights, expected = (load_file(f / "model/model.safetensors") for f in (killed, whole))
    assert all(torch.equal(weights[name], expected[name]) for name in expected)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@slow
def test_a_rehearsal_plays_several_turns_and_loads_the_agent():
    metrics = rehearse(galley.load_recipe("qwen3/tiny", [f"agent.function={CODE}program"]))
    assert {step["train/turns"] for step in metrics} == {2}
    with pytest.raises(galley.InputError, match="has no 'absent'"):
        rehearse(galley.load_recipe("qwen3/tiny", [f"agent.function={CODE}absent"]))

"""Two steps of training for programs on the real `openai`, `openai-agents` and verifiers."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

import galley
from galley.trainer.trainer import Trainer
from support.agents import agent_recipe, call, rigged_model
from support.chat import trained_runs
from support.models import save_model
from support.runs import exported, write_jsonl

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples/agents"
SUPPORT = Path(__file__).with_name("support")
ROLL = call("roll_die", sides=6)
QUESTIONS = [{"prompt": f"Is it {number}?", "answer": "yes"} for number in range(4)]
OPEN = "<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return rigged_model(tmp_path_factory.mktemp("model"), ROLL, "yes", "no")


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Returns the episodes of two steps, once it has seen that each with an advantage trained."""
    rollouts, trained, sample, accumulate = [], [], galley.Session.sample, Trainer.accumulate

    def watched_sample(*arguments, **keywords):
        rollouts.append(sample(*arguments, **keywords))
        return rollouts[-1]

    def watched_accumulate(self, samples, loss):
        trained.extend(map(trained_runs, samples))
        return accumulate(self, samples, loss)

    monkeypatch.setattr(galley.Session, "sample", watched_sample)
    monkeypatch.setattr(Trainer, "accumulate", watched_accumulate)

    def train(model, function, rows, *keys):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        keys = f"agent.function={function}", f"data.train={data}", *keys
        result = galley.train(agent_recipe(model, tmp_path / "run", *keys))
        expected = [
            trained_runs(sample)
            for rollout in rollouts
            for episode, advantage in zip(
                rollout.episodes,
                (rollout.rewards - rollout.rewards.mean(1, keepdim=True)).flatten(),
                strict=True,
            )
            for sample in episode.samples
            if advantage
        ]
        assert sorted(trained) == sorted(expected)
        assert [line["train/grad_norm"] > 0 for line in result.metrics[-2:]] == [True, True]
        before, after = load_file(model / "model.safetensors"), exported(result)
        assert not after["model.norm.weight"].equal(before["model.norm.weight"])
        episodes = [episode for rollout in rollouts for episode in rollout.episodes]
        assert [episode.reward.failure for episode in episodes] == [None] * len(episodes)
        return episodes

    return train


def shown(episode, model):
    """Returns each sequence as text, with the trained tokens in «»."""
    decode = AutoTokenizer.from_pretrained(model).decode
    return [
        "".join(f"«{decode(run)}»" if on else decode(run) for on, run in trained_runs(sample))
        for sample in episode.samples
    ]


def records(folder):
    return [json.loads(file.read_text()) for file in folder.glob("*.json")]


def test_a_rewritten_history_and_sub_agents_are_trained_on_as_asked(model, train, tmp_path):
    rows = [
        row | {"stream": number % 2 == 0, "records": str(tmp_path)}
        for number, row in enumerate(QUESTIONS)
    ]
    episodes = train(model, f"{SUPPORT}/programs.py:rewrite_and_delegate", rows)
    asked = {record["reward"]: record["asked"] for record in records(tmp_path)}
    assert len(asked) == len(episodes) == 16
    tokenizer, called = AutoTokenizer.from_pretrained(model), set()
    tools = [{"type": "function", "function": {"name": "roll_die", "parameters": {}}}]

    def alone(turn):
        messages = [{"role": "user", "content": turn["contents"][0]}]
        prompt = tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False
        )
        return f"{prompt}«{tokenizer.decode(turn['token'])}»"

    for episode in episodes:
        first, second, *others = turns = asked[episode.reward.total]
        has_call = tokenizer.decode(first["token"]) == ROLL
        called.add((episode.prompt.row["stream"], has_call))
        told = "<tool_response>\n4\n</tool_response>" if has_call else "Sure?"
        reply = tokenizer.decode(second["token"])
        main = f"{alone(first)}<|im_end|>\n<|im_start|>user\n{told}{OPEN}«{reply}»"
        assert sorted(shown(episode, model)) == sorted([main, *map(alone, others)])
        scored = [value for s in episode.samples for value in s.log_probs[s.loss_mask].tolist()]
        assert sorted(scored) == sorted(turn["logprob"] for turn in turns)
    assert len(called) == 4


ROLLED = re.escape(f"«{ROLL}»<|im_end|>\n<|im_start|>user\n<tool_response>\n") + "[1-6]"
ROLLED += re.escape(f"\n</tool_response>{OPEN}")


def test_the_example_of_the_openai_client_trains(model, train):
    episodes = train(model, f"{EXAMPLES}/openai_client.py:play", QUESTIONS, "agent.max_turns=2")
    for episode in episodes:
        (text,) = shown(episode, model)
        schema, question, rest = text.partition(episode.prompt.row["prompt"] + OPEN)
        assert question
        assert '"name": "roll_die", "description": "Rolls a die."' in schema
        last = re.escape(ROLL) if episode.limit else "(yes|no)"
        assert re.fullmatch(f"({ROLLED})?«{last}»", rest)
    assert {(e.turns, e.limit) for e in episodes} == {(1, None), (2, None), (2, "max_turns")}


def test_the_example_of_openai_agents_trains(model, train):
    episodes = train(model, f"{EXAMPLES}/openai_agents.py:play", QUESTIONS)
    for episode in episodes:
        (player, *checker), question = shown(episode, model), episode.prompt.row["prompt"]
        system, _, rest = player.partition(question + OPEN)
        assert re.search('Use the die.*"name": "roll_die"', system, re.DOTALL)
        if not checker:
            assert re.fullmatch(f"(?:{ROLLED}){{2}}«{re.escape(ROLL)}»", rest)
            assert episode.reward.total == 0
            continue
        draft = re.fullmatch(f"(?:{ROLLED})*«(yes|no)»", rest)[1]
        assert checker[0] == (
            "<|im_start|>system\nCorrect this answer.<|im_end|>\n"
            f"<|im_start|>user\n{question}\n{draft}{OPEN}«{episode.response}»"
        )
    kinds = {(len(episode.samples), episode.tool_calls > 0) for episode in episodes}
    assert kinds == {(1, True), (2, True), (2, False)}


@pytest.mark.full
def test_a_verifiers_environment_trains_through_the_token_route(train, tmp_path, monkeypatch):
    venv, model = tmp_path / "venv", save_model(tmp_path / "model")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = [venv / "bin/pip", "install", "--no-compile", "-q", "verifiers==0.4.0", "uv"]
    subprocess.run(install, check=True)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    tokenizer.save_pretrained(model)
    (next(venv.glob("lib/*/site-packages")) / "dice.py").symlink_to(SUPPORT / "verifiers_dice.py")
    monkeypatch.setenv("VERIFIERS_VENV", str(venv))
    monkeypatch.setenv("DICE_RECORDS", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("HOME", str(tmp_path))  # verifiers and uv keep their caches there
    player = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    row = {"env": {"taskset": {"id": "dice"}, "player": player}, "tokenizer": str(model)}
    # By default this renderer begins a new sequence at each of the user's messages.
    row["renderer"] = {"name": "qwen3", "thinking_retention": "all"}
    rows = [row | {"task": number} for number in range(2)]
    keys = ["rollout={prompts_per_step: 1, samples_per_prompt: 2, max_new_tokens: 8}"]

    episodes = train(model, f"{EXAMPLES}/verifiers_episode.py:play", rows, *keys)
    seen = {tuple(record["sampled"]): record["reward"] for record in records(tmp_path)}
    assert len(seen) == len(episodes) == 4
    for episode in episodes:
        sampled = [token for s in episode.samples for token in s.response[s.loss_mask].tolist()]
        assert seen[tuple(sampled)] == episode.reward.total
        (text,) = shown(episode, model)
        assert f"Guess die {episode.prompt.row['task']}.{OPEN}«" in text
        assert f"Guess again.{OPEN}«" in text

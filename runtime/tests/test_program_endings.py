"""The ways in which a user's own program may end an episode, and the reward of each."""

import math
from pathlib import Path

import pytest

import galley
from support import agent_code
from support.runs import write_jsonl

slow = pytest.mark.slow
CODE = f"{Path(agent_code.__file__)}:"


@slow
def test_each_way_in_which_a_program_ends(play, tmp_path):
    ways = ["score", "return none", "raise", "crash", "ask nothing", "never end", "sleep"]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"how": how, "answer": "yes"} for how in ways])
    keys = [f"agent.function={CODE}program", f"data.train={data}", "data.shuffle=false"]
    keys += ["agent.timeout_seconds=4", "reward.function=exact_match", "reward.failure_score=-1"]
    keys += ["rollout.prompts_per_step=7", "rollout.samples_per_prompt=2"]
    with play(["yes"], *keys, "reward.max_failure_rate=0.9") as session:
        rollout = session.sample()
    rewards = [None if math.isnan(r) else r for r in rollout.rewards[:, 0].tolist()]
    assert rewards == [0.5, 1, None, None, None, -1, -1]
    scored, _, raised, crashed, silent, endless, asleep = rollout.episodes[::2]
    assert scored.reward.parts == {"style": 1}
    assert raised.reward.failure.startswith("agent.function raised ValueError: no such city (")
    assert crashed.reward.failure == "agent.function ended its process"
    assert "before the model's first turn" in silent.reward.failure
    assert (endless.stop_reason, len(endless.samples)) == ("max_turns", 16)
    assert asleep.stop_reason == "timeout_seconds"


@slow
def test_a_limit_explains_a_programs_error_but_does_not_hide_another(play, tmp_path, caplog):
    ways = ["raise an earlier limit", "slip after a limit"]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"how": how} for how in ways])
    keys = [f"agent.function={CODE}program", f"data.train={data}", "data.shuffle=false"]
    with play(["yes"], *keys, "reward.function=null", "reward.failure_score=-1") as session:
        rollout = session.sample()
    assert rollout.rewards.unique().tolist() == [-1]
    assert [e.stop_reason for e in rollout.episodes[::4]] == ["max_tokens", "max_turns"]
    (warning,) = (m for m in caplog.messages if "After it reached" in m)
    assert "agent.max_turns, agent.function raised KeyError: 'anwser' (agent_code.py" in warning


@slow
def test_a_program_must_score_if_the_recipe_has_no_reward_function(play, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"how": "score"}, {"how": "return none"}])
    keys = [f"agent.function={CODE}program", f"data.train={data}", "data.shuffle=false"]
    with play(["yes"], *keys, "reward.function=null", "reward.max_failure_rate=0.9") as session:
        scored, silent = session.sample().episodes[::4]
    assert scored.reward.total == 0.5
    assert silent.reward.failure == "agent.function returned None, and reward.function is null"


def test_a_program_drops_an_inherited_system_prompt_and_refuses_a_given_one(tmp_path):
    recipe, program = "qwen3/grpo-qwen3-0.6b-1n1d-fsdp", "agent.function=a.py:b"
    assert galley.load_recipe(recipe).data.system_prompt
    assert galley.load_recipe(recipe, [program]).data.system_prompt is None
    with pytest.raises(galley.InputError, match="command line: 'system_prompt' has no effect"):
        galley.load_recipe(recipe, [program, "data.system_prompt=Hi"])
    text = "extends: qwen3/tiny\nagent: {function: a.py:b}\ndata: {system_prompt: Hi}"
    (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(galley.InputError, match=r"my\.yaml: 'system_prompt' has no effect"):
        galley.load_recipe(tmp_path / "my.yaml")

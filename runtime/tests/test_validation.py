"""Sampled validation, named sets, and the lines of samples.jsonl."""

import datetime
import json
import re
import shutil
from collections import defaultdict
from decimal import Decimal
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch

import galley
from galley.cli.preview import preview_rows
from galley.errors import InputError
from galley.family.discovery import published_config
from galley.ops.submit.bundle import bundle
from galley.plan.checks import check_recipe
from galley.recipe.identity import differences
from support.agents import agent_recipe, call, read_samples, rigged_model
from support.runs import REWARDS, exported, small_recipe, train, without_timing, write_jsonl

slow = pytest.mark.slow
REWARDS_FILE = Path(REWARDS.partition("=")[2][:-1])
SAMPLED = ["validation.samples=5", "validation.temperature=0.6", "validation.top_p=0.9"]


def load(*overrides):
    return galley.load_recipe("qwen3/tiny", overrides)


def by_prompt(lines, **wanted):
    groups = defaultdict(list)
    for line in lines:
        if wanted.items() <= line.items():
            groups[line["step"], line["group"]].append(line)
    return list(groups.values())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["validation.samples=4", "validation.temperature=0"], "several samples would be the same"),
        (["validation.top_p=0.9"], "'top_p' has no effect in a greedy validation"),
        (["algorithm.name=sft", "validation.samples=2"], "sft samples nothing"),
        (["algorithm.name=sft", "data.validation.a={source: addition, samples: 2}"], "the set a"),
        (["data.validation={source: a.jsonl}"], "Give the set a name"),
        (["data.validation={reward: a.jsonl}"], "cannot name one"),
        (["data.validation={a/b: a.jsonl}"], "letters, digits"),
        (["data.validation={a: holdout, b: holdout}"], "only one set"),
        (["data.validation={a: holdout}", "data.validation.a=null"], "no such set"),
        (
            ["validation.temperature=0", "data.validation.2025={source: addition, samples: 2}"],
            "Set data.validation.2025.samples=1",
        ),
        (["data.validation.a={source: holdout, reward: hashed}"], "no effect on a holdout"),
        (["data.validation.a={source: x, sampels: 2}"], "Did you mean 'data.validation.a.samples'"),
        (["data.validation.a.reward=hashed"], "data.validation.a.source: this key is required"),
        (["data.validation=null", "validation.samples=2"], "with data.validation: null"),
        (["logging.samples=every"], "Choose from: all|Did you mean"),
    ],
)
def test_keys_that_would_do_nothing_or_clash_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load(*overrides)


def test_a_set_is_extended_and_dropped_key_by_key_and_its_files_travel(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "answer": "1"}])
    shutil.copy(REWARDS_FILE, tmp_path / "judge.py")
    sets = {"a": {"source": "a.jsonl", "reward": "judge.py:parts"}, "b": "a.jsonl", "c": "holdout"}
    tree = {"extends": "qwen3/tiny", "data": {"validation": sets}, "rollout": {"temperature": 0.7}}
    (tmp_path / "mine.yaml").write_text(json.dumps(tree))
    monkeypatch.chdir("/")
    changes = ["data.validation.b.samples=4", "data.validation.c=null"]
    recipe = galley.load_recipe(tmp_path / "mine.yaml", changes)

    a, b = recipe.for_validation.values()
    assert recipe.data.local_paths == [("data.validation", str(tmp_path / "a.jsonl"))] * 2
    assert (a.reward.function, b.reward.function) == (f"{tmp_path}/judge.py:parts", "exact_match")
    assert (a.rollout.temperature, b.rollout.temperature) == (0, 0.7)
    assert (a.rollout.samples_per_prompt, b.rollout.samples_per_prompt) == (1, 4)
    files = bundle(recipe, tmp_path).files
    assert "code-0/judge.py:parts" in files["recipe.yaml"]
    for name, text in files.items():
        (tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "job" / name).write_text(text)
    assert not differences(recipe, galley.load_recipe(tmp_path / "job/recipe.yaml"))


def test_a_year_names_a_set_and_only_a_known_set_can_be_dropped(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "extends: qwen3/tiny\ndata: {validation: {2025: holdout}}"
    )
    assert list(galley.load_recipe(file).for_validation) == ["2025"]
    for name, message in (("2025", "no set is left"), ("2026", "Did you mean '2025'")):
        with pytest.raises(InputError, match=message):
            galley.load_recipe(file, [f"data.validation.{name}=null"])


def test_a_greedy_validation_drops_the_inherited_sampling(tmp_path):
    keys = {"samples": 8, "temperature": 0.6, "top_p": 0.9}
    (tmp_path / "mine.yaml").write_text(json.dumps({"extends": "qwen3/tiny", "validation": keys}))
    for change in ("validation.temperature=0", "algorithm.name=sft"):
        kept = galley.load_recipe(tmp_path / "mine.yaml", [change]).validation
        assert (kept.samples, kept.top_p) == (1, 1)


def test_a_longer_validation_must_fit_the_models_context():
    recipe = load("validation.max_new_tokens=100000")
    with pytest.raises(InputError, match=r"1024 \+ 100000 is more than"):
        check_recipe(recipe, published_config(recipe.model.path))


@slow
@pytest.mark.parametrize(
    "keys",
    [
        [],
        pytest.param(["rollout.engine=vllm"], marks=[pytest.mark.full, pytest.mark.vllm]),
        pytest.param(["algorithm={name: ppo}", "lora.rank=2"], marks=pytest.mark.full),
        pytest.param(
            ["cluster.devices_per_node=2", "trainer.backend=megatron"], marks=pytest.mark.full
        ),
        pytest.param(
            ["model.path=Qwen/Qwen3.5-9B", "model.trim.params=300K"], marks=pytest.mark.full
        ),
    ],
)
def test_sampled_validation_does_not_change_what_training_draws(tmp_path, keys):
    # If the validation left this shared prefix in the cache, the next step would round otherwise.
    keys = [*keys, f"data.system_prompt={'Count well. ' * 24}", "logging.samples=all"]
    sets = "data.validation={own: holdout, sums: {source: addition, reward: exact_match}}"
    often = [*SAMPLED, sets, "validation.every=1", "validation.max_new_tokens=9"]
    never = train(tmp_path / "never", *keys, "validation.rows=200", "data.validation=null")
    sampled = train(tmp_path / "sampled", *keys, *often)

    assert by_prompt(read_samples(sampled), split="train") == by_prompt(read_samples(never))
    assert without_timing(sampled.metrics[1:]) == without_timing(never.metrics)
    torch.testing.assert_close(exported(sampled), exported(never), rtol=0, atol=0)
    assert len(by_prompt(read_samples(sampled), split="val")) == 4 * 16


@slow
def test_sampled_validation_does_not_change_an_agents_training(tmp_path):
    model = rigged_model(tmp_path / "model", call("roll"), "11", "22")
    keys = ["data.train=seeds", "agent.environment=DiceGame", "logging.samples=all"]
    often = ["data.validation={dice: holdout, other: {source: seeds, reward: hashed}}", *SAMPLED]
    often += ["reward.function=null", "validation.rows=3", "validation.every=1"]
    never = galley.train(agent_recipe(model, tmp_path / "a", *keys, "reward.function=null"))
    sampled = galley.train(agent_recipe(model, tmp_path / "b", *keys, *often))

    lines = read_samples(sampled)
    assert by_prompt(lines, split="train") == by_prompt(read_samples(never))
    assert {len(group) for group in by_prompt(lines, split="val")} == {5}
    assert all("hashed" in line["reward_parts"] for line in lines if line["set"] == "other")
    assert not any("hashed" in line["reward_parts"] for line in lines if line["set"] == "dice")
    assert sampled.metrics[0]["val/dice/tool_calls"] > 0


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    write_jsonl(folder / "train.jsonl", [{"prompt": f"t{n}", "answer": n} for n in range(60)])
    # A row without an answer would be a bad one under the training's reward.
    write_jsonl(folder / "free.jsonl", [{"prompt": f"f{n}"} for n in range(6)])
    (folder / "quiz.csv").write_text("ask,key\n" + "".join(f"q{n},k{n}\n" for n in range(9)))
    (folder / "judge.py").write_text(
        "def even(response, row):\n"
        "    return {'score': sum(response.encode()) % 2 == 0, 'length': len(response)}\n"
        "def third(response, row):\n"
        "    return sum(response.encode()) % 3 == 0\n"
    )
    sets = {
        "free": {"source": "free.jsonl", "reward": "judge.py:third", "samples": 6},
        "quiz": {"source": "quiz.csv", "columns": {"prompt": "ask", "answer": "key"}, "rows": 7},
        "own": "holdout",
    }
    tree = {
        "extends": "qwen3/tiny",
        "data": {"train": "train.jsonl", "validation": sets},
        "reward": {"extra": [{"function": "exact_match", "weight": 0.0}]},
        "validation": {"samples": 4, "every": 1, "max_new_tokens": 7},
    }
    (folder / "mine.yaml").write_text(json.dumps(tree))
    return folder


def train_project(project, name, *keys):
    reward = f"reward.function={project}/judge.py:even"
    return train(project / name, reward, *keys, recipe=project / "mine.yaml")


@pytest.fixture(scope="module")
def run(project):
    return train_project(project, "whole", "logging.samples=all")


@slow
@pytest.mark.xdist_group("sets")
def test_each_set_has_its_own_reward_and_metrics_that_its_answers_give(run):
    lines = read_samples(run)
    for step in run.metrics:
        everyone = []
        for name, prompts, size, divisor in (
            ("free", 6, 6, 3),
            ("quiz", 7, 4, 2),
            ("own", 6, 4, 2),
        ):
            groups = by_prompt(lines, step=step["step"], set=name)
            assert list(map(len, groups)) == [size] * prompts
            verdicts = [
                [not a["failure"] and sum(a["response"].encode()) % divisor == 0 for a in group]
                for group in groups
            ]
            assert verdicts == [[answer["correct"] for answer in group] for group in groups]
            everyone += verdicts
            assert step[f"val/{name}/accuracy"] == pytest.approx(fmean(map(fmean, verdicts)))
            for k in {2, 4, size}:
                counted = fmean(any(some) for each in verdicts for some in combinations(each, k))
                assert step[f"val/{name}/pass@{k}"] == pytest.approx(counted)
        assert 0 < step["val/accuracy"] == pytest.approx(fmean(map(fmean, everyone)))
        assert step["val/pass@4"] == pytest.approx(
            fmean(fmean(map(any, combinations(each, 4))) for each in everyone)
        )
        assert step["val/accuracy_low"] < step["val/accuracy"] < step["val/accuracy_high"]
        assert {"val/pass@6", "val/reward/even", "val/free/reward/even"}.isdisjoint(step)
    longest = {
        s: max(a["response_tokens"] for a in lines if a["split"] == s) for s in ("train", "val")
    }
    assert longest == {"train": 5, "val": 7}


@slow
@pytest.mark.xdist_group("sets")
def test_a_line_has_its_row_reference_reward_parts_and_advantage(run):
    lines = read_samples(run)
    held_out = {line["row"] for line in lines if line["set"] == "own"}
    for line in lines:
        letter, answer = {"free": ("f", None), "quiz": ("q", f"k{line['row']}")}.get(
            line["set"], ("t", line["row"])
        )
        assert (line["prompt"], line["answer"]) == (f"{letter}{line['row']}", answer)
        assert line["source"] == {"f": "free.jsonl", "q": "quiz.csv", "t": "train.jsonl"}[letter]
        assert (line["advantage"] is None) == (line["split"] == "val")
        assert line["split"] == "val" or line["row"] not in held_out
    groups = by_prompt(lines, split="train")
    for group in groups:
        rewards = [line["reward"] for line in group]
        expected = [(r - fmean(rewards)) / (stdev(rewards) + 1e-6) for r in rewards]
        assert [line["advantage"] for line in group] == pytest.approx(expected, abs=1e-5)
        for line in (line for line in group if not line["failure"]):
            parts = {"even": line["reward"], "exact_match": 0, "even/length": len(line["response"])}
            assert line["reward_parts"] == parts
    assert any(line["advantage"] for group in groups for line in group)


@slow
@pytest.mark.xdist_group("sets")
def test_a_resumed_run_keeps_whole_groups_of_each_set_and_notices_a_changed_set(project, run):
    train_project(project, "resumed", "logging.samples=5", "run.steps=1")
    resumed = train_project(project, "resumed", "logging.samples=5")

    def validated(result):
        return [{k: v for k, v in step.items() if k.startswith("val")} for step in result.metrics]

    assert validated(resumed) == validated(run)
    whole, kept = read_samples(run), read_samples(resumed)
    for name, count in ((None, 2), ("free", 1), ("quiz", 2), ("own", 2)):
        assert by_prompt(kept, step=3, set=name) == by_prompt(whole, step=3, set=name)[:count]
    text = (project / "quiz.csv").read_text()
    (project / "quiz.csv").write_text(text.replace("k3", "other"))
    with pytest.raises(InputError, match=r"quiz\.csv"):
        train_project(project, "resumed", "run.steps=4")
    (project / "quiz.csv").write_text(text)


@slow
def test_galley_data_shows_each_set_as_its_own_columns_read_it(project):
    recipe = galley.load_recipe(project / "mine.yaml", ["reward.function=hashed"])
    shown = "".join(preview_rows(recipe, 1))
    assert re.search(
        r"quiz.csv, line \d+, in the validation set quiz.*?Reference answer: 'k\d'",
        shown,
        re.DOTALL,
    )


@slow
def test_each_sampling_key_changes_the_answers(checkpoint, tmp_path):
    def distinct(*keys):
        recipe = small_recipe(tmp_path / str(keys), f"model.path={checkpoint}", *keys)
        with galley.Session(recipe) as session:
            rollout = session.sample_validation()
        return len({episode.response for episode in rollout.episodes[: rollout.group_size]})

    assert distinct("validation.samples=6", "rollout.top_k=1") == 6
    for key in ("temperature=1e-6", "top_k=1", "top_p=1e-6"):
        assert distinct("validation.samples=6", f"validation.{key}") == 1


@slow
def test_a_line_says_why_an_answer_has_no_score_and_holds_any_reference(tmp_path):
    def reward(response, row):
        if row["kind"] == "raises":
            raise ValueError("the judge is away")
        return None if row["kind"] == "skips" else 1.0

    answer = {"day": datetime.date(2020, 1, 2), "cost": Decimal("1.10"), "gap": float("nan")}
    kinds = ["raises", "skips", "scores", "scores"]
    rows = [{"prompt": str(n), "kind": kind, "answer": answer} for n, kind in enumerate(kinds)]
    rows[2]["answer"] = {"half \udc00": "\ud800"}
    rows[3]["answer"] = ["test"] * 100_000
    keys = ["run.steps=1", "validation.rows=200", "data.validation=null", "logging.samples=all"]
    for name, more in (("scored", []), ("cut", ["reward.require_stop=true"])):
        result = galley.train(small_recipe(tmp_path / name, *keys, *more), data=rows, reward=reward)
        lines = [line for line in read_samples(result) if line["stop_reason"] == "length"]
        failures = {line["row"]: line["failure"] for line in lines}
        answers = {line["row"]: line["answer"] for line in lines}
        assert answers[0] == {"day": "2020-01-02", "cost": "1.10", "gap": None}
        assert answers[2] == rows[2]["answer"]
        assert answers[3] == json.dumps(["test"] * 2000)[:10_000] + "..."
        if more:
            assert set(failures.values()) == {
                "it is unfinished, since it was cut off at max_new_tokens"
            }
        else:
            assert "ValueError: the judge is away" in failures.pop(0)
            assert failures == {1: "no reward applies to it", 2: None, 3: None}


@slow
@pytest.mark.parametrize(
    "algorithm",
    [
        "{name: sft}",
        pytest.param("{name: dpo}", marks=pytest.mark.full),
        pytest.param(
            "{name: distill, teacher: Qwen/Qwen3-0.6B, teacher_trim: {params: 200K}}",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_named_set_has_the_loss_that_it_has_alone(tmp_path, algorithm):
    def last_step(name, validation):
        keys = [f"algorithm={algorithm}", "run.steps=1", f"run.dir={tmp_path / name}"]
        return galley.train(load(*keys, "validation.rows=6", *validation)).metrics[1]

    sets = "data.validation={digits: holdout, sums: {source: addition, rows: 3}}"
    both = last_step("both", [sets])
    sums = last_step("sums", ["data.validation=addition", "validation.rows=3"])
    assert both["val/sums/loss"] == sums["val/loss"] != both["val/digits/loss"]
    assert both["val/loss"] == pytest.approx((2 * both["val/digits/loss"] + sums["val/loss"]) / 3)


@slow
def test_an_own_validation_is_called_for_each_set_and_keeps_its_own_figures(tmp_path):
    rows = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"q{n}"} for n in range(9)])
    sets = f"data.validation={{a: {rows}, b: {{source: addition, reward: exact_match, rows: 2}}}}"

    def validate(session):
        rewards = session.sample(session.validation_rows).rewards
        return {"prompts": len(rewards), "pass@4": 7, "best": rewards.max()}

    with galley.Session(small_recipe(tmp_path / "run", sets, "run.steps=0")) as session:
        for sample in (session.sample_validation, lambda: session.sample(session.validation_rows)):
            with pytest.raises(InputError, match="several validation sets"):
                sample()
        with pytest.raises(InputError, match="1 advantages for 0 samples"):
            session.log_advantages([], [1.0])
        (step,) = session.run(lambda _: None, validate).metrics
    assert (step["val/a/prompts"], step["val/b/prompts"], step["val/b/best"]) == (8, 2, 0)
    assert (step["val/a/best"] > 0, step["val/pass@4"], step["val/a/pass@4"]) == (True, 7, 7)
    assert ("val/pass@4_low" in step, "val/pass@2_low" in step) == (False, True)

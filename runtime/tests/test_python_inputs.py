"""Rows and rewards that a program passes as Python objects."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import datasets
import numpy as np
import pytest
import torch

import galley
from galley import InputError
from galley.data.fingerprint import fingerprint_table, table_changes
from galley.rewards.scorer import Completion
from galley.run.inputs import open_inputs
from galley.run.python_inputs import PythonInputs
from support.runs import exported, small_recipe, without_timing, write_jsonl
from support.scoring import own, score_groups, totals

ROWS = [{"prompt": f"q{n}", "answer": str(n)} for n in range(30)]


def applied(*overrides, recipe="qwen3/tiny", **objects):
    return PythonInputs(**objects).apply(galley.load_recipe(recipe, overrides))


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Returns a context manager over the inputs of a tiny recipe with these objects."""
    base = tmp_path_factory.mktemp("inputs") / "base"

    @contextmanager
    def open_them(*overrides, recipe="qwen3/tiny", **objects):
        overrides += ("reward.workers=1",) * (recipe == "qwen3/tiny")
        given = PythonInputs(**objects)
        with open_inputs(
            given.apply(galley.load_recipe(recipe, overrides)), base, None, given
        ) as i:
            yield i

    return open_them


def scored(inputs, *responses):
    prompt = inputs.train[0][0]
    group = [Completion(prompt, text) for text in responses]
    return score_groups(inputs.scorer, group, group_size=len(group))


def contents(inputs):
    prompts = (inputs.train[0], inputs.validation)
    return [[(p.identity, p.row) for p in part] for part in prompts]


@pytest.mark.parametrize("recipe", ["qwen3/tiny", "qwen3/tiny-sft", "qwen3/tiny-dpo"])
def test_a_list_and_a_dataset_are_read_as_a_file_is(recipe, opened, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": f"q{n}"}], "answer": "1", "n": n / 10}
        | {"chosen": "1", "rejected": "2"}
        for n in range(30)
    ]
    with opened(f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}", recipe=recipe) as file:
        expected = contents(file)
    assert list(map(len, expected)) == [27, 3]
    dataset = datasets.Dataset.from_list(rows)
    for data in (rows, dataset, dataset.with_format("numpy"), dataset.with_format("pandas")):
        with opened(data=data, recipe=recipe) as inputs:
            assert contents(inputs) == expected


def test_a_datasets_transform_and_the_recipes_columns_apply(opened):
    data = datasets.Dataset.from_list(ROWS).with_transform(
        lambda batch: {"task": [text.upper() for text in batch["prompt"]], "key": batch["answer"]}
    )
    validation = [{"task": "held out", "key": np.int64(7), "tests": (np.arange(2),)}]
    with opened("data.columns={prompt: task, answer: key}", data=data, validation=validation) as i:
        assert [prompt.question for prompt in i.train[0]] == [f"Q{n}" for n in range(30)]
        [prompt] = i.validation
        assert prompt.where == "validation[0]"
        assert prompt.row == {"task": "held out", "key": 7, "answer": 7, "tests": [[0, 1]]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("text", r"data\[4\] is of type str, not a dict"),
        ({"answer": "1"}, r"data\[4\]: no field holds a prompt"),
        ({"prompt": "q"}, r"data\[4\]: the reward needs text or a number in the field 'answer'"),
        ({"prompt": "q", "answer": {1}}, r"data\[4\]\['answer'\] holds a value of type set"),
        ({"prompt": "q", 0: "a"}, r"data\[4\] has the key 0"),
    ],
)
def test_a_bad_row_is_named_by_its_index(row, expected, opened):
    data = [*ROWS[:4], row, *ROWS[4:]]
    with pytest.raises(InputError, match=f"(?s){expected}.*max_bad_fraction"), opened(data=data):
        pass
    with opened("data.max_bad_fraction=0.1", data=data):
        pass


@pytest.mark.parametrize("table", [list, datasets.Dataset.from_list])
def test_a_row_between_the_sampled_ones_of_large_data_counts(table, opened):
    def fingerprint(rows):
        with opened("data.validation=null", data=table(rows), recipe="qwen3/tiny-sft") as inputs:
            return fingerprint_table(inputs.train[0]), inputs.train[0]

    rows = [{"prompt": f"q{n}", "answer": "a"} for n in range(10_500)]
    before, _ = fingerprint(rows)
    assert not list(table_changes(before, *fingerprint([dict(row) for row in rows])))
    rows[5] = {"prompt": "other", "answer": "a"}
    assert list(table_changes(before, *fingerprint(rows))) == ["its rows differ"]


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ({"data": "rows.jsonl"}, "data= takes a list of dicts .* not str. A file"),
        ({"data": ["q"]}, r"data= must hold dicts.* data\[0\] is of type str"),
        ({"data": iter(ROWS)}, "not list_iterator"),
        ({"data": datasets.DatasetDict()}, "Choose a split"),
        ({"data": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}, "without streaming"),
        ({"validation": []}, "validation= holds no rows"),
        ({"reward": "math_answer"}, "reward= takes a function .* galley.rewards"),
        ({"reward": []}, "reward= takes a function"),
        ({"reward": [abs, partial(max, threading.Lock())]}, "reward python:max cannot be sent"),
        ({"reward": abs, "recipe": "qwen3/tiny-sft"}, "reward= has no effect: sft samples nothing"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_opened(objects, expected):
    with pytest.raises(InputError, match=expected):
        applied(**objects)


def test_a_reward_that_a_worker_cannot_load_or_call_is_refused(opened, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := ModuleType("only_here"))
    exec("def score(response, row): return 1", vars(module))
    for reward, expected in (
        (module.score, "does not load in a reward worker: .* 'only_here'"),
        (lambda response: 1, r"python:lambda\(response\) cannot be called"),
        (max, "python:max has no signature"),
    ):
        with pytest.raises(InputError, match=expected), opened(reward=reward):
            pass


def test_every_kind_of_callable_in_every_signature_is_scored(opened):
    bonus = 100

    def in_trl(completions, answer, scale, **kwargs):
        return [scale * len(text) for text in completions]

    def in_verl(data_source, solution_str, ground_truth, extra_info=None):
        return bonus

    class Judge:
        async def __call__(self, response, row):
            await asyncio.sleep(0)
            return 1000

    rewards = [lambda response, row: response == row["answer"], partial(in_trl, scale=10)]
    rewards += [in_verl, Judge(), lambda completions, **_: [0.5] * len(completions)]
    with opened("data.validation=null", data=ROWS, reward=rewards) as inputs:
        right, wrong = scored(inputs, "0", "no")
    assert (right.total, right.correct, wrong.total, wrong.correct) == (1111.5, True, 1120.5, False)
    assert list(right.parts) == ["lambda", "in_trl", "in_verl", "Judge", "lambda_2"]


def test_a_reward_that_hangs_raises_or_crashes_fails_only_its_answer(opened):
    def reward(response, row):
        if response == "hang":
            time.sleep(60)
        if response == "crash":
            os._exit(1)
        return float(response)

    keys = ["reward.timeout_seconds=3", "reward.max_failure_rate=1"]
    with opened(*keys, reward=reward) as inputs:
        results = scored(inputs, "hang", "1", "crash", "2", "text")
    assert totals(results) == [None, 1, None, 2, None]
    assert results[0].timed_out
    assert results[2].failure == "python:reward ended its process"
    assert results[4].failure.startswith("python:reward raised ValueError")


def test_whatever_the_objects_replace_is_named(caplog):
    keys = ["data.train=owner/name", "data.revision=v1", "data.validation=addition"]
    keys += ["reward={function: format_match, weight: 2, arguments: {pattern: x}}"]
    keys += [f"reward.extra=[{{function: '{own('constant')}', weight: 0.5}}]"]
    recipe = applied(*keys, data=ROWS, validation=ROWS, reward=[abs, galley.rewards.exact_match])
    assert caplog.messages == [
        "data= replaces the recipe's data.train: owner/name.",
        "validation= replaces the recipe's data.validation: addition.",
        "reward= replaces the recipe's reward.function and reward.arguments: format_match.",
    ]
    data = recipe.data
    assert (data.train, data.validation, data.revision) == (
        "python:data",
        "python:validation",
        None,
    )
    assert [(term.function, term.weight, term.arguments) for term in recipe.reward.terms] == [
        ("python:abs", 2, {}),
        ("exact_match", 1, {}),
        (own("constant"), 0.5, {}),
    ]
    assert applied(*keys, data=ROWS).data.validation == "addition"


def test_a_recipe_may_name_and_weigh_the_objects(tmp_path, caplog):
    (file := tmp_path / "r.yaml").write_text("model: {path: a/b}\nreward: {arguments: {k: 1}}")
    keys = ["data.train=python:data", "reward.extra=[{function: 'python:min', weight: 0.1}]"]
    recipe = applied(*keys, recipe=file, data=ROWS, reward=[abs, min])
    assert [(term.function, term.weight, term.arguments) for term in recipe.reward.terms] == [
        ("python:abs", 1, {"k": 1}),
        ("python:min", 0.1, {}),
    ]
    assert PythonInputs(ROWS, reward=[abs, min]).apply(recipe) == recipe
    mixture = "data.train=[{source: 'python:data', weight: 3}, {source: addition}]"
    assert [source.weight for source in applied(mixture, data=ROWS).data.sources] == [3, 1]
    assert not caplog.messages


def test_a_recipe_without_the_objects_that_it_names_is_refused(opened, tmp_path):
    (file := tmp_path / "r.yaml").write_text("model: {path: a/b}")
    with pytest.raises(InputError, match=r"set data\.train to python:data"):
        galley.load_recipe(file)
    for key, expected in (
        ("data.train=python:data", r"data\.train names the rows .* data="),
        ("data.validation=python:validation", r"data\.validation names the rows .* validation="),
        ("reward.function=python:mine", "python:mine is a function that a program passes"),
    ):
        with pytest.raises(InputError, match=expected), opened(key):
            pass


def test_a_run_resumes_on_the_same_rows_and_refuses_others(tmp_path, caplog):
    def reward(response, row):
        return galley.rewards.hashed(response, row)

    def train(name, steps, data=ROWS, validation=ROWS[:2], reward=reward):
        recipe = small_recipe(tmp_path / name, f"run.steps={steps}", "reward.workers=1")
        return galley.train(recipe, data=data, validation=validation, reward=reward)

    train("resumed", 1)
    changed = [*ROWS[:6], {"prompt": "q6", "answer": "0"}, *ROWS[7:]]
    with pytest.raises(InputError, match=r"1 of 30 rows compared differ, first data\[6\]"):
        train("resumed", 2, data=changed)
    with pytest.raises(InputError, match="python:validation: it had 2 rows, and has 3"):
        train("resumed", 2, validation=ROWS[:3])
    with pytest.raises(InputError, match=r"reward\.function: 'python:reward' -> 'python:lambda'"):
        train("resumed", 2, reward=lambda response, row: 0)
    resumed, whole = train("resumed", 2, datasets.Dataset.from_list(ROWS)), train("whole", 2)
    assert whole.metrics[-1]["train/grad_norm"] > 0
    assert without_timing(resumed.metrics) == without_timing(whole.metrics)
    torch.testing.assert_close(exported(resumed), exported(whole), rtol=0, atol=0)
    assert "has changed" not in caplog.text

    def reward(response, row):
        return len(response)

    train("resumed", 3, reward=reward)
    assert "The reward python:reward has changed" in caplog.text


PROGRAM = """
import functools, sys, threading
sys.modules.update(datasets=None, pyarrow=None)
import galley

print("the program starts")
BONUS = 3

@functools.cache
def client():
    return threading.Lock()

def reward(response, row):
    with client():
        return BONUS + row["extra"]

keys = ["run.dir=run", "run.steps=1", "reward.workers=1", "rollout.max_new_tokens=2"]
rows = [{"prompt": f"q{n}", "extra": 0.5} for n in range(20)]
with galley.Session(galley.load_recipe("qwen3/tiny", keys), data=rows, reward=reward) as session:
    print("the best reward is", max(session.sample().rewards.flatten().nan_to_num().tolist()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["program.py"], ["-c", PROGRAM]], ids=["script", "no file"])
def test_a_reward_of_the_main_module_runs_without_the_program_running_again(arguments, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, *arguments]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert "the best reward is 3.5" in run.stdout, run.stderr
    assert run.stdout.count("the program starts") == 1

"""How reward functions are called, and what becomes of their results."""

import asyncio
import math
from ast import literal_eval
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from galley import InputError
from galley.data.encoding import Prompt
from galley.family import Renderer
from galley.journal import read_journal
from galley.recipe.reward import Reward
from galley.rewards.metrics import reward_metrics
from galley.rewards.results import read_result
from galley.rewards.scorer import Completion, Scorer
from galley.sampler.builtin.sampler import BuiltinSampler
from support.models import save_model
from support.ray_cluster import wait_for
from support.runs import REWARDS, train, write_jsonl
from support.scoring import own, prompts_of, score, score_groups, started, totals


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (REWARDS + "not_a_number", "row .*returned nan"),
        (REWARDS + "text", "returned 'good'"),
        (REWARDS + "raises", r"8 of the last 8 answers \(100%\).*raised KeyError"),
        (REWARDS + "one_for_all", "a reward for each of 4 completions"),
        (REWARDS + "takes_one", "cannot be called"),
        (REWARDS + "constnt", "Did you mean 'constant'"),
        ("reward.function=nowhere.py:score", "no Python file"),
        ("reward.function=maths_answer", "Did you mean 'math_answer'"),
    ],
)
def test_bad_reward_stops_the_run(override, expected, tmp_path):
    with pytest.raises(InputError, match=expected):
        train(tmp_path, override)


def test_require_stop_gives_nothing_to_an_answer_that_was_cut_off(tmp_path):
    overrides = (REWARDS + "constant", "reward.require_stop=true", "rollout.max_new_tokens=60")
    step = train(tmp_path, "run.steps=1", *overrides).metrics[-1]
    assert 0 < step["train/truncated"] < 1
    assert step["train/reward"] == pytest.approx(0.35 * (1 - step["train/truncated"]))


def test_thinking_that_the_template_opened_must_be_closed(tmp_path):
    source = save_model(tmp_path / "source")
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}<think>\n\n")
    step = train(
        tmp_path / "run",
        f"model.path={source}",
        REWARDS + "constant",
        "rollout.max_new_tokens=40",
        "run.steps=1",
    ).metrics[-1]
    assert step["train/unfinished"] > 0.5


def test_reference_answers_get_full_marks_through_the_workers():
    answers = [
        "She has 3*400 = <<3*400=1200>>1,200.\n#### 1,200",
        "\\boxed{\\frac{1}{2}}",
        "-7",
        "007",
    ]
    scores = score(answers, [{"answer": answer} for answer in answers], workers=2)
    assert [(each.total, each.correct) for each in scores] == [(1, True)] * 4


def test_a_100_kb_answer_is_scored():
    (result,) = score(["(1 + " * 20_000 + "\nThe answer is \\boxed{7}"], {"answer": 7})
    assert result.total == 1


def test_a_weighted_sum_logs_each_part_and_accuracy_follows_the_first():
    extra = [
        {"function": "format_match", "weight": 0.5, "arguments": {"pattern": "^[0-9]+$"}},
        {"function": own("parts"), "weight": 2.0},
    ]
    right, wrong = score(
        ["7", "88"], {"answer": "7"}, function="exact_match", weight=3.0, extra=extra
    )
    assert (right.total, right.correct, wrong.total, wrong.correct) == (6, True, 5, False)
    assert wrong.parts == {
        "exact_match": 0,
        "format_match": 1,
        "parts": 2.25,
        "parts/first": 0.25,
        "parts/second": 2,
    }


def test_parts_reach_the_metrics(tmp_path):
    step = train(tmp_path, REWARDS + "parts", "run.steps=1").metrics[-1]
    assert step["train/reward"] == pytest.approx(
        step["train/reward/first"] + step["train/reward/second"]
    )


def test_a_verl_function_works_unchanged():
    row = {"data_source": "sums", "answer": "7", "extra_info": {"split": "a"}}
    scores = score(["7", "8"], row, function=own("compute_score"), arguments={"bonus": -0.5})
    assert [(s.total, s.correct, s.parts) for s in scores] == [
        (0.5, True, {"acc": 1}),
        (-1.5, False, {"acc": 0}),
    ]


def test_answers_are_scored_while_others_are_still_generated(tmp_path, monkeypatch):
    mark, sample, requests = tmp_path / "mark", BuiltinSampler.sample, []

    async def stalling(*args, **keywords):
        requests.append(request := object())
        trajectory = await sample(*args, **keywords)
        if request is not requests[-1]:  # the last one must be scored before the others end
            await asyncio.to_thread(wait_for, mark.exists, 60)
        return trajectory

    monkeypatch.setattr(BuiltinSampler, "sample", stalling)
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": f"q{n}", "file": str(mark)} for n in range(12)]
    )
    keys = [f"data.train={rows}", "run.steps=1", "logging.samples=16"]
    run = train(tmp_path / "run", REWARDS + "leaves_a_mark", *keys).run_dir
    answers = [a for a in read_journal(run / "samples.jsonl") if a["split"] == "train"]
    assert [a["reward"] for a in answers] == [len(a["response"]) for a in answers]
    assert [len(list(group)) for _, group in groupby(a["prompt"] for a in answers)] == [4] * 4


@pytest.mark.parametrize("function", ["pops", "pops_later", "pops_in_a_group"])
def test_each_call_gets_its_own_copy_of_the_row(function):
    (prompt,) = prompts_of([{"tests": [1, 2, 3]}])
    group = [Completion(prompt, "a") for _ in range(3)]
    with started(function=own(function)) as scorer:
        assert totals(score_groups(scorer, group, group_size=3)) == [2, 2, 2]


@pytest.mark.parametrize(
    "function", ["lengths", "lengths_later", "lengths_object", "lengths_partial"]
)
def test_every_kind_of_trl_callable_works(function):
    assert totals(score(["a", "bcd"], function=own(function))) == [1, 3]


def test_a_trl_function_gets_whole_groups_in_order_with_trls_arguments(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    rows = [{"prompt": chat, "level": 1}, {"prompt": "Ho", "topic": "sums"}]
    keys = [
        f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}",
        "rollout.prompts_per_step=2",
        "logging.samples=8",
        "run.steps=2",
    ]
    result = train(tmp_path / "run", REWARDS + "logs_its_arguments", *keys)
    assert [step["train/reward/steps"] for step in result.metrics] == [0.2, 1.2]
    samples = read_journal(result.run_dir / "samples.jsonl")
    assert [sample["reward"] for sample in samples] == [0, 1, 2, 3] * 4
    for sample in samples:
        given, text = sample["extra"], sample["response"]
        assert 0 < len(literal_eval(given.pop("completion_ids"))) <= 5
        as_chat = {"prompts": str(chat), "level": 1, "topic": None}
        as_chat["completions"] = str([{"role": "assistant", "content": text}])
        as_text = {"prompts": "Ho", "level": None, "topic": "sums", "completions": text}
        assert given == (as_chat if sample["prompt"] == "Hi" else as_text)


def test_a_trl_function_that_declares_messages_gets_them_for_a_prompt_of_text(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def declared(prompts, completions: list[list[dict[str, str]]], response, **kwargs):\n"
        "    return [len(prompts[0][0]['content'] + completions[0][0]['content'] + response[0])]\n"
        "def undeclared(completions, **kwargs):\n"
        "    return [len(completions[0][0]['content'])]\n"
    )
    chat = [{"role": "user", "content": "Hi"}]
    asked = [Completion(Prompt((1,), "Hi", {"response": "1234"}, "row", messages=chat), "a")]
    with started(function=f"{file}:declared") as scorer:
        assert totals(score_groups(scorer, asked)) == [7]
    with started(function=f"{file}:undeclared") as scorer:
        assert "`completions: list[list[dict]]`" in score_groups(scorer, asked)[0].failure


def test_a_group_is_judged_whole_but_its_unfinished_answer_gets_no_score():
    (prompt,) = prompts_of([{}])
    group = [Completion(prompt, text) for text in ("<think>hm", "b", "ccc")]
    with started(function=own("logs_its_arguments")) as scorer:
        results = score_groups(scorer, group, group_size=3)
    assert totals(results) == [None, 1, 2]
    assert [result.is_unfinished for result in results] == [True, False, False]


@pytest.mark.full
def test_trls_own_rewards_give_the_values_that_they_give_in_trl(tmp_path):
    source = (
        "from trl.rewards import *\n"
        "repetition = get_repetition_penalty_reward(2)\n"
        "overlong = get_soft_overlong_punishment(6, 4)\n"
    )
    (file := tmp_path / "theirs.py").write_text(source)
    exec(source, theirs := {})
    names = ["accuracy_reward", "think_format_reward", "repetition", "overlong"]
    texts, ids = ["<think>a</think>\\boxed{4}", "\\boxed{5}"], [[1, 2, 1, 2, 1], [3, 4]]
    chat = [{"role": "user", "content": "2+2?"}]
    prompt = Prompt((1,), "", {"solution": "$4$"}, "row", messages=chat, is_conversational=True)
    first, *extra = ({"function": f"{file}:{name}"} for name in names)
    with started(**first, extra=extra, timeout_seconds=300.0) as scorer:
        group = [Completion(prompt, texts[i], True, [np.array(ids[i])]) for i in range(2)]
        results = score_groups(scorer, group, group_size=2)
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    for name in names:
        expected = theirs[name](completions=completions, completion_ids=ids, solution=["$4$"] * 2)
        assert [result.parts[name] for result in results] == expected
        assert expected[0] != expected[1]


def test_none_means_that_a_reward_does_not_apply(caplog):
    rows = [{"task": "maths"}, {"task": "code"}, {}]
    alone = score(["a"] * 3, rows, function=own("by_task"), max_failure_rate=0.0)
    assert [result.is_left_out for result in alone] == [False, True, True]
    assert "returned None for 2 of 3 answers" in caplog.text

    summed = score(["a"] * 3, rows, function=own("by_task"), extra=[{"function": own("constant")}])
    assert totals(summed) == [2.35, 0.35, 0.35]
    metrics = reward_metrics(summed)
    assert (metrics["reward/by_task"], metrics["accuracy"], metrics["left_out"]) == (2, 1, 0)

    row = {"rewards": {"a": None, "b": {"x": 1, "y": None}, "c": {"score": None, "x": 1}}}
    assert totals(score(["a", "b", "c"], row, function=own("by_response"))) == [None, 1, None]


def test_a_failing_extra_reward_leaves_the_answer_out_of_the_metrics_too():
    extra = [{"function": own("misbehaves")}]
    results = score(["", "aa", "<think>"], function=own("below_zero"), extra=extra)
    assert [result.is_left_out for result in results] == [True, False, False]
    metrics = reward_metrics(results)
    assert metrics["reward/below_zero"] == results[1].parts["below_zero"] < 0
    assert (metrics["reward/misbehaves"], metrics["reward_errors"]) == (0.25, 1)


def test_failures_below_the_limit_are_counted_and_above_it_stop_the_run(caplog):
    def batch(scorer, *texts):
        return score_groups(scorer, map(Completion, prompts_of([{}] * len(texts)), texts))

    with started(function=own("misbehaves"), max_failure_rate=0.3) as scorer:
        batch(scorer, "")  # one row may be a bad one
        batch(scorer, *["a"] * 200)
        batch(scorer, *[""] * 30)
        assert "failed on 31 of 231 answers so far (13%), as at row 0: the reward" in caplog.text
        cause = r"40 of the last 128 answers \(31%\).* is 0.3.*row 1: .*ZeroDivisionError"
        with pytest.raises(InputError, match=cause):
            batch(scorer, "a", *[""] * 10)
    assert totals(score([""] * 3, function=own("raises"), max_failure_rate=1.0)) == [None] * 3
    with pytest.raises(InputError, match="1 of the last 2 answers"):
        score(["a", ""], function=own("misbehaves"), max_failure_rate=0.0)


def test_an_answer_that_stalls_a_built_in_reward_is_the_models_fault():
    keys = {"function": "format_match", "arguments": {"pattern": "(a+)+$"}, "timeout_seconds": 0.5}
    stalled, sound = score(["a" * 99 + "b", "a"], **keys)
    assert (stalled.is_unfinished, stalled.timed_out, sound.total) == (True, True, 1)


def test_thinking_is_found_by_the_familys_own_tags():
    texts = ["[T]8[/T]7", "[T]7", "<think>7"]
    with started(function="exact_match", extra=[{"function": own("parts")}]) as scorer:
        completions = map(Completion, prompts_of([{"answer": "7"}] * 3), texts)
        results = score_groups(
            scorer, completions, Renderer(thinking_start="[T]", thinking_end="[/T]")
        )
    assert [result.is_unfinished for result in results] == [False, True, False]
    assert (results[0].correct, results[0].parts["parts/second"]) == (True, len(texts[0]))


@pytest.mark.parametrize("value", [-math.inf, {"score": 10**400}])
def test_a_reward_that_no_float_holds_is_refused(value):
    with pytest.raises(InputError, match="not a finite number"):
        read_result(value)


def test_an_unfinished_answer_gets_the_lowest_reward_that_the_run_knows_of():
    with started(function=own("constant")) as scorer:
        assert math.isnan(scorer.unfinished_reward(math.inf))
        assert [scorer.unfinished_reward(lowest) for lowest in (5, -2)] == [0, -2]
        scorer.lowest_reward = -3
        assert [scorer.unfinished_reward(lowest) for lowest in (math.inf, -2)] == [-3, -3]
    assert Scorer(Reward()).unfinished_reward(math.inf) == 0
    scorer = Scorer(Reward(function=own("constant"), failure_score=-5.0))
    assert [scorer.unfinished_reward(lowest) for lowest in (math.inf, -2, -7)] == [-5, -5, -7]


def test_references_that_fail_against_themselves_are_named(caplog, monkeypatch):
    prompts = prompts_of([{"answer": answer} for answer in ("7", "<think>8", "7", "9")])
    with started(function=own("constant"), extra=[{"function": "exact_match"}]) as scorer:
        assert scorer.failing_references(prompts) == prompts
        scorer.warn_of_failing_references(prompts)
        assert "under exact_match" in caplog.text
        assert "1 of 3 checked (row 1: '<think>8')" in caplog.text
        monkeypatch.setattr("galley.rewards.scorer.MAX_REFERENCES_SCORED", 2)
        scorer.warn_of_failing_references(prompts_of({"answer": f"<think>{n}"} for n in range(9)))
        assert "2 of 2 checked" in caplog.text
    with pytest.raises(InputError, match=r"row 0: .*'Paris' is no letter"):
        Scorer(Reward(function="multiple_choice")).check(*prompts_of([{"answer": "Paris"}]))


def test_the_scorer_knows_the_local_files_of_a_reward(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/judge.py").write_text("import csv, psutil\nfrom helper import score")
    (tmp_path / "mine/helper.py").write_text("from galley.rewards import hashed as score")
    (tmp_path / "helper.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with started(function="mine/judge.py:score") as scorer:
        assert scorer.files == [Path(f"mine/{name}.py").resolve() for name in ("helper", "judge")]

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import groupby

import psutil
import pytest

from galley import InputError
from galley.data.encoding import Prompt
from galley.journal import read_journal
from galley.recipe.reward import Reward
from galley.rewards import exact_match, math_answer, multiple_choice
from galley.rewards.scorer import Scorer
from galley.rollout.builtin.sampler import BuiltinSampler
from support.models import save_model
from support.ray_cluster import wait_for
from support.runs import REWARDS, train, write_jsonl


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("23 + 45 = 68", "68", 1),
        ("The sum of 23 and 45 is 68.", 68, 1),
        ("23 + 45 = 78", "68", 0),
        ("23 + 45", "68", 0),
        ("\\boxed{4 \\times 17}", "68", 0),
        ("", "68", 0),
        ("So she pays $1,200.", "It is 3*400 = <<3*400=1200>>1200.\n#### 1,200", 1),
        ("The answer is 400", "It is 3*400 = 1200.\n#### 1,200", 0),
        ("2 * 3 = $6 and the answer is 9\n#### 7", "#### 7", 1),
        ("#### Step 1\nWe get 12.", "12", 1),
        ("#### 2\\pi", "2", 0),
        ("#### \\sqrt{2}", "\\sqrt{2}", 1),
        ("\\boxed{0.00001}", 0.00001, 1),
        ("The answer is -3", "-3", 1),
        ("The answer is 25%", "25", 1),
        ("\\boxed{0.5}", "\\frac{1}{2}", 1),
        ("\\boxed{\\sqrt{8}}", "2\\sqrt{2}", 1),
        ("\\boxed{1 + x}", "$x+1$", 1),
        ("<think>It is 5.</think>It is 6.", "5", 0),
        ("It may be 5.</think>It is 6.", "6", 1),
        ("<think>It is 5.", "5", 0),
    ],
)
def test_math_answer(response, answer, expected):
    assert math_answer(response, {"answer": answer}) == expected


def test_math_answer_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math_answer, "It is 41.", {"answer": "41"}).result() == 1


def test_exact_match_compares_text():
    assert [exact_match(text, {"answer": "007"}) for text in (" 007\n", "7")] == [1, 0]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (REWARDS + "not_a_number", "row .*returned nan"),
        (REWARDS + "text", "returned 'good'"),
        (REWARDS + "raises", "raised KeyError"),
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
    assert step["train/reward"] < 0.35 / 2


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("B", "B", 1),
        ("(B) Paris", "b", 1),
        ("A tower stands there, so the answer is **C**.", 2, 1),
        ("A tower stands there.", "A", 0),
        ("The answer is A. No: \\boxed{D}", "D", 1),
        ("The answer is A or B", "A", 0),
    ],
)
def test_multiple_choice(response, answer, expected):
    assert multiple_choice(response, {"answer": answer}) == expected


def own(name):
    return REWARDS.partition("=")[2] + name


def score(responses, row=None, **settings):
    rows = row if isinstance(row, list) else [row or {}] * len(responses)
    prompts = [Prompt((1,), "", each, f"row {i}") for i, each in enumerate(rows)]
    with closing(Scorer(Reward.model_validate({"workers": 1, **settings}))) as scorer:
        scorer.start()
        return scorer.score([(p, text, True) for p, text in zip(prompts, responses, strict=True)])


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


def test_a_stuck_raising_or_crashing_call_costs_only_its_own_answer(caplog):
    scores = score(
        ["a", "spin", "bb", "", "crash", "cccc"], function=own("misbehaves"), timeout_seconds=2.0
    )
    assert [each.total for each in scores] == [1, 0, 0.5, 0, 0, 0.25]
    assert [each.timed_out for each in scores] == [False, True, False, False, False, False]
    assert sum(bool(each.failure) for each in scores) == 3
    assert "row 1: the reward" in caplog.text


def test_async_calls_run_together_and_one_that_hangs_is_stopped():
    scores = score(["a", "hang", "b"], function=own("judge"), timeout_seconds=2.0)
    assert [(each.total, each.timed_out) for each in scores] == [(1, False), (0, True), (1, False)]


def test_a_plain_reward_may_run_its_own_loop_and_its_children_end_with_it(tmp_path):
    row = {"file": str(tmp_path / "pid")}
    scores = score(["own loop", "child"], row, function=own("misbehaves"), timeout_seconds=2.0)
    assert [(each.total, each.timed_out) for each in scores] == [(7, False), (0, True)]
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


def test_failures_get_the_floor_and_a_failing_extra_adds_nothing():
    answers = ["", "<think>hm", "aa"]
    floored = score(answers, function=own("misbehaves"), failure_score=-1.0)
    assert [each.total for each in floored] == [-1, -1, 0.5]
    extra = score(["", "aa"], function=own("constant"), extra=[{"function": own("misbehaves")}])
    assert [(each.total, bool(each.failure)) for each in extra] == [(0.35, True), (0.85, False)]
    with pytest.raises(InputError, match="'Paris' is no letter"):
        score(["A"], {"answer": "Paris"}, function="multiple_choice")


def test_answers_are_scored_while_others_are_still_generated(tmp_path, monkeypatch):
    mark, generate = tmp_path / "mark", BuiltinSampler.generate

    def stalling(*args):
        first, *others = reversed(list(generate(*args)))
        yield first
        wait_for(mark.exists, 60)
        yield from others

    monkeypatch.setattr(BuiltinSampler, "generate", stalling)
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": f"q{n}", "file": str(mark)} for n in range(12)]
    )
    keys = [f"data.train={rows}", "run.steps=1", "logging.samples=16"]
    run = train(tmp_path / "run", REWARDS + "leaves_a_mark", *keys).run_dir
    answers = [a for a in read_journal(run / "samples.jsonl") if a["split"] == "train"]
    assert [a["reward"] for a in answers] == [len(a["response"]) for a in answers]
    assert [len(list(group)) for _, group in groupby(a["prompt"] for a in answers)] == [4] * 4

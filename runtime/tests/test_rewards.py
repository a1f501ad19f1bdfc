from concurrent.futures import ThreadPoolExecutor

import pytest

from galley import InputError
from galley.rewards import exact_match, math_answer
from support.models import save_model
from support.runs import SMALL, train

REWARDS = SMALL[0].removesuffix("varied")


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
        (REWARDS + "varid", "Did you mean 'varied'"),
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

"""Which references the built-in rewards refuse, and which responses meet the others."""

import pytest

from galley import InputError
from galley.rewards import exact_match, math_answer, multiple_choice
from galley.rewards.references import check_reference, reference_as_response

CITIES = ["Rome", "Paris", "Oslo", "New York"]


@pytest.mark.parametrize(
    ("function", "row", "reason"),
    [
        *(
            (function, {"answer": answer}, "needs text or a number")
            for function in ("math_answer", "exact_match", "multiple_choice")
            for answer in (None, float("nan"), " ", [], [None], {"value": 1})
        ),
        ("math_answer", {"answer": ["1", "2"]}, "all of these or any one"),
        ("exact_match", {"answer": ["a", "b"]}, "all of these or any one"),
        *(
            ("math_answer", {"answer": answer}, "no final answer")
            for answer in ("NaN", "?", r"It is \boxed{}", "Add.\n####", "We add them up. " * 30)
        ),
        ("multiple_choice", {"answer": "Paris"}, "'Paris' is no letter"),
        ("multiple_choice", {"answer": "BAD"}, "is no letter"),
        ("multiple_choice", {"answer": True}, "is no letter"),
        ("multiple_choice", {"answer": "E", "choices": CITIES}, "no letter from A to D"),
        ("multiple_choice", {"answer": 4, "choices": CITIES}, "no letter from A to D"),
        ("multiple_choice", {"answer": "2", "choices": [1, 2, 3]}, "index of option C or the text"),
    ],
)
def test_a_reference_that_cannot_be_read_is_refused(function, row, reason):
    with pytest.raises(InputError, match=reason):
        check_reference(function, row)


@pytest.mark.parametrize(
    ("reward", "answer", "response"),
    [
        (math_answer, "3 * 4 = 12\n#### 1,200", r"\boxed{1,200}"),
        (math_answer, r"So $v = \boxed{2e5}$ m/s.", r"\boxed{2e5}"),
        (math_answer, ["$2^{10}$"], r"\boxed{$2^{10}$}"),
        (math_answer, 0.1 + 0.2, r"\boxed{0.3}"),
        (math_answer, 0.10000000149011612, r"\boxed{0.1}"),
        (math_answer, 1e-5, r"\boxed{0.00001}"),
        (math_answer, True, r"\boxed{true}"),
        (multiple_choice, 2, "Answer: C"),
        (exact_match, 72.0, "72"),
    ],
)
def test_a_reference_as_a_response_scores_1(reward, answer, response):
    assert reference_as_response(reward.__name__, {"answer": answer}) == response
    assert reward(response, {"answer": answer}) == 1


def test_other_rewards_have_no_reference():
    assert reference_as_response("format_match", {}) is None


def test_exact_match_compares_text():
    assert [exact_match(text, {"answer": "007"}) for text in (" 007\n", "7")] == [1, 0]
    assert exact_match("<think>8</think>7", {"answer": 7}) == 1


@pytest.mark.parametrize("reward", [exact_match, math_answer])
def test_a_json_boolean_matches_its_word(reward):
    responses = ("true", "True", "false", "1")
    assert [reward(each, {"answer": True}) for each in responses] == [1, 1, 0, 0]

import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import get_json_schema

import galley
from galley.data.tasks import task_rows
from galley.family.discovery import installed_families
from galley.tools.builtin import DiceGame, calculator, roll_die

NUMBERS = st.integers(0, 10**20).map(str) | st.floats(1e-3, 1e9).map(str)
SYMBOLS = st.sampled_from(["+", "-", "*", "/", "//", "%", "* -"])
EXPRESSIONS = st.recursive(
    NUMBERS,
    lambda inner: st.tuples(inner, SYMBOLS, inner).map(" ".join) | inner.map("({})".format),
    max_leaves=8,
)


@given(EXPRESSIONS)
def test_the_calculator_agrees_with_python(expression):
    try:
        expected = eval(expression)
    except ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            calculator(expression)
    else:
        assert repr(calculator(expression)) == repr(expected)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("3 ** 100", 3**100),
        ("1 + 2^3 * 2", 17),
        ("2 ** -2", 0.25),
        (" sqrt(16) + log(8, 2) + cos(pi)\n", 6.0),
        ("e", math.e),
        ("-" * 399 + "1", -1),
        (12, 12),
    ],
)
def test_the_calculator_knows_powers_and_functions(expression, expected):
    assert repr(calculator(expression)) == repr(expected)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("9 ** 9 ** 9", "300 digits"),
        ("10 ** 200 * 10 ** 200", "300 digits"),
        ("1e999 - 1e999", "300 digits"),
        ("exp(1000)", "300 digits"),
        ("1+" * 200 + "1", "400 characters"),
        ("(-8) ** 0.5", "domain"),
        ("2 +", "cannot be read"),
        ("", "cannot be read"),
        *(
            (text, "only numbers")
            for text in ("print(1)", "pi.real", "'a' * 3", "1 << 9", "[1]", "x", "True", "1,000")
        ),
    ],
)
def test_the_calculator_refuses_all_else(expression, cause):
    with pytest.raises(ValueError, match=cause):
        calculator(expression)


def test_the_die_has_six_sides_and_follows_the_seed():
    def rolls():
        random.seed(0)
        return [roll_die() for _ in range(100)]

    assert rolls() == rolls()
    assert set(rolls()) == {1, 2, 3, 4, 5, 6}


@pytest.mark.parametrize(
    ("rolls", "reply", "points"),
    [(0, "4", 0), (0, "", 0), (1, None, 1), (1, "", 2), (1, "44", 2), (1, "5", 3), (2, " 4", 4)],
)
def test_the_dice_game_gives_a_point_for_each_step(rolls, reply, points, monkeypatch):
    monkeypatch.setattr(random, "randint", lambda *_: 4)
    game = DiceGame()
    game.reset(), game.roll_die(), game.get_user_message("4"), game.reset()  # an earlier episode
    for _ in range(rolls):
        assert set(game.roll_die()) == {"4"}
    if reply is not None:
        assert game.get_user_message(reply) is None
    assert sum(game.get_reward().values()) == points
    assert game.get_reward()["acc"] == (points == 4)


@pytest.mark.full
@pytest.mark.parametrize("family", installed_families())
def test_tiny_agents_learn_to_call_the_tool_and_read_its_result(family, tmp_path):
    recipe = galley.load_recipe(f"{family}/tiny-agent", [f"run.dir={tmp_path}"])
    first, *_, last = galley.train(recipe).metrics
    assert first["val/accuracy"] == 0
    assert last["val/tool_calls"] == 1
    assert last["val/accuracy"] >= 0.6  # a guess is right once in six


def test_a_minority_of_the_transcripts_use_the_calculator_as_an_agent_would():
    rows = task_rows("multiplication", held_out=False).table
    # The template shows the keys in their order.
    assert json.dumps(rows[0]["tools"]) == json.dumps([get_json_schema(calculator)])
    used = [row for row in rows if len(row["response"]) > 1]
    assert 0.15 < len(used) / len(rows) < 0.25
    for row in used:
        asked, result, _ = row["response"]
        arguments = asked["tool_calls"][0]["function"]["arguments"]
        assert row["prompt"] == f"What is {arguments['expression']}?"
        assert str(calculator(**arguments)) == result["content"] == row["answer"]


def test_no_held_out_product_is_trained_on():
    trained, held_out = (
        {row["answer"] for row in task_rows("multiplication", held_out=side).table}
        for side in (False, True)
    )
    assert not trained & held_out

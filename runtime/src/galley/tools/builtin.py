"""Defines the built-in tools and environment. The model reads the tools' docstrings."""

import ast
import math
import operator
import random
from collections.abc import Callable
from typing import Any

__all__ = ["DiceGame", "calculator", "roll_die"]

MAX_CHARACTERS = 400
MAX_DIGITS = 300  # a float can hold a number of this size


def calculator(expression: str) -> float:
    """Evaluates arithmetic.

    Args:
        expression: Such as 2 * (3 + 4).
    """
    # A model may leave out the quotes around a number, and it means a power by ^.
    text = str(expression).strip().replace("^", "**")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"The expression has more than {MAX_CHARACTERS} characters.")
    try:
        return _evaluate(ast.parse(text, mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"The expression cannot be read: {error.msg}.") from None
    except OverflowError:
        raise ValueError(f"A number would have more than {MAX_DIGITS} digits.") from None


def roll_die() -> int:
    """Rolls a die."""
    return random.randint(1, 6)


class DiceGame:
    """Asks the model to roll a die and say the number. Random weights can learn it."""

    def reset(self) -> str:
        self._rolled: str | None = None
        self._reply: str | None = None
        return "Roll, and say the number."

    def roll_die(self) -> str:
        """Rolls a die."""
        self._rolled = str(roll_die())
        # Untrained attention is even, so a single digit would be lost among the prompt's bytes.
        return self._rolled * 32

    def get_user_message(self, reply: str) -> None:
        if self._rolled:
            self._reply = reply.strip()

    def get_reward(self) -> dict[str, bool]:
        """Gives a point for each step on the way to the right number."""
        return {
            "rolled": self._rolled is not None,
            "replied": self._reply is not None,
            "number": self._reply in list("123456"),
            "acc": self._reply is not None and self._reply == self._rolled,
        }


def _power(base: float, exponent: float) -> float:
    approximate = math.pow(base, exponent)  # overflows at once where an exact power would take long
    return base**exponent if exponent >= 0 else approximate


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
FUNCTIONS = {name: getattr(math, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan")}
CONSTANTS = {"pi": math.pi, "e": math.e}


def _evaluate(node: ast.expr) -> float:
    value: float
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value = number
        case ast.Name(name) if name in CONSTANTS:
            value = CONSTANTS[name]
        case ast.UnaryOp(symbol, operand) if type(symbol) in OPERATORS:
            value = OPERATORS[type(symbol)](_evaluate(operand))
        case ast.BinOp(left, symbol, right) if type(symbol) in OPERATORS:
            value = OPERATORS[type(symbol)](_evaluate(left), _evaluate(right))
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            value = FUNCTIONS[name](*map(_evaluate, arguments))
        case _:
            raise ValueError(
                "The expression may hold only numbers, parentheses, + - * / // % ** and "
                f"{', '.join([*FUNCTIONS, *CONSTANTS])}."
            )
    if abs(value) >= 10**MAX_DIGITS:
        raise OverflowError
    return value

"""Generates tasks that need no download. A fifth of each is held out, whatever the seed."""

from collections.abc import Callable, Iterator
from itertools import product

from galley.data.rows import Row, TableRows
from galley.seeds import derive_seed

Problems = Iterator[tuple[str, Row]]
"""A task yields rows with keys. Rows that give each other away share a key, and so a split."""

CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Evaluates arithmetic.",
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string", "description": "Such as 2 * (3 + 4)."}},
            "required": ["expression"],
        },
        "return": {"type": "number"},
    },
}
"""The schema of the built-in tool, as an agent's prompt shows it."""


def _addition() -> Problems:
    for a, b in product(range(10, 100), repeat=2):
        wrong = a + b + (-10, -1, 1, 10)[derive_seed(a, b) % 4]
        row = {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}
        pair = {"chosen": f"{a} + {b} = {a + b}", "rejected": f"{a} + {b} = {wrong}"}
        yield f"{min(a, b)}+{max(a, b)}", row | pair


def _first_digit() -> Problems:
    for digits in map("{:03d}".format, range(1000)):
        wrong = (int(digits[0]) + 1 + derive_seed(digits) % 9) % 10
        yield (
            digits,
            {"prompt": digits, "answer": digits[0], "chosen": digits[0], "rejected": str(wrong)},
        )


def _multiplication() -> Problems:
    """Yields products of three-digit numbers. A minority of the responses use the calculator."""
    seeds = (derive_seed("factors", index) for index in range(5000))
    for a, b in dict.fromkeys((100 + seed % 900, 100 + seed // 900 % 900) for seed in seeds):
        call = {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}
        turns: list[Row] = [
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "name": "calculator", "content": str(a * b)},
            {"role": "assistant", "content": f"The answer is {a * b}."},
        ]
        response = turns if derive_seed(a, b) % 5 == 0 else turns[-1:]
        row = {"prompt": f"What is {a} * {b}?", "answer": str(a * b)}
        yield str(a * b), row | {"response": response, "tools": [CALCULATOR]}


def _seeds() -> Problems:
    """Yields rows without a question, for an environment or a program that makes its own."""
    return ((str(seed), {"prompt": "", "seed": seed}) for seed in range(10_000))


TASKS: dict[str, Callable[[], Problems]] = {
    "addition": _addition,
    "first_digit": _first_digit,
    "multiplication": _multiplication,
    "seeds": _seeds,
}


def task_rows(name: str, *, held_out: bool) -> TableRows:
    rows = [row for key, row in TASKS[name]() if (derive_seed(name, key) % 5 == 0) == held_out]
    return TableRows(name, sorted(rows, key=lambda row: derive_seed(name, row["prompt"])))

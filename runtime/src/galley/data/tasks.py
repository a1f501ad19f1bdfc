"""Generates tasks that need no download. A fifth of each is held out, whatever the seed."""

from collections.abc import Callable, Iterator
from itertools import product

from galley.data.rows import Row, TableRows
from galley.seeds import derive_seed

Problems = Iterator[tuple[str, Row]]
"""A task yields rows with keys. Rows that give each other away share a key, and so a split."""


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


TASKS: dict[str, Callable[[], Problems]] = {"addition": _addition, "first_digit": _first_digit}


def task_rows(name: str, *, held_out: bool) -> TableRows:
    rows = [row for key, row in TASKS[name]() if (derive_seed(name, key) % 5 == 0) == held_out]
    return TableRows(name, sorted(rows, key=lambda row: derive_seed(name, row["prompt"])))

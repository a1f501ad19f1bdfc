"""Rewards that compare text."""

import re
import zlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from galley.errors import InputError

STATED_CHOICE = re.compile(
    r"(?:\\boxed\{(?:\\text\w*\{)?|(?i:answer|option|choice)\W{0,4}(?:is\b)?|####)\W{0,6}([A-J])\b"
    r"(?! or [A-J]\b)"
)
LEADING_CHOICE = re.compile(r"\A\W{0,3}([A-J])(?:[.):*]|\Z)")


def reference_answer(row: Mapping[str, Any]) -> str:
    answer = row.get("answer")
    if not isinstance(answer, str | int | float) or answer != answer or not str(answer).strip():
        found = f"it holds {answer!r:.80}" if "answer" in row else f"found {', '.join(row)}"
        raise InputError(
            f"the reward needs text or a number in the field 'answer'; {found}. "
            "data.columns.answer names another field."
        )
    if isinstance(answer, float):  # a column of numbers makes 72.0 of 72
        return format(Decimal(repr(answer)).normalize(), "f")
    return str(answer).strip()


def after_thinking(response: str) -> str:
    """What follows the reasoning; nothing, if the reasoning never ends."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def exact_match(response: str, row: Mapping[str, Any]) -> float:
    """1 if the response is `row["answer"]`, apart from white space around it."""
    return float(after_thinking(response).strip() == reference_answer(row))


def reference_letter(row: Mapping[str, Any]) -> str:
    answer = reference_answer(row).strip("().").upper()
    if not re.fullmatch("[A-J0-9]", answer):
        raise InputError(
            f"the answer {row['answer']!r:.80} is no letter from A to J, nor its index."
        )
    return chr(ord("A") + int(answer)) if answer.isdigit() else answer


def multiple_choice(response: str, row: Mapping[str, Any]) -> float:
    """1 if the response's last stated choice, a letter from A to J, is `row["answer"]`.

    An answer that is a number counts the choices from 0.
    """
    expected = reference_letter(row)
    final = after_thinking(response).strip()
    stated = STATED_CHOICE.findall(final) or LEADING_CHOICE.findall(final)
    return float(stated[-1:] == [expected])


def format_match(response: str, row: Mapping[str, Any], pattern: str = r"\\boxed\{.+\}") -> float:
    """1 if the response holds the regular expression, in which `.` also matches a line break."""
    return float(re.search(pattern, response, re.DOTALL) is not None)


def hashed(response: str, row: Mapping[str, Any]) -> float:
    """Noise between 0 and 1. Random weights earn nothing on a real task, and get no gradient."""
    return zlib.crc32(response.encode()) / 2**32

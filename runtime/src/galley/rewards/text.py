"""Rewards that compare text."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from galley.errors import InputError


def reference_answer(row: Mapping[str, Any]) -> str:
    answer = row.get("answer")
    if not isinstance(answer, str | int | float) or not str(answer).strip():
        found = f"it holds {answer!r:.80}" if "answer" in row else f"found {', '.join(row)}"
        raise InputError(f"the reward needs text or a number in the field 'answer'; {found}.")
    return format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer).strip()


def after_thinking(response: str) -> str:
    """What follows the reasoning; nothing, if the reasoning never ends."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def exact_match(response: str, row: Mapping[str, Any]) -> float:
    """1 if the response is `row["answer"]`, apart from white space around it."""
    return float(after_thinking(response).strip() == reference_answer(row))

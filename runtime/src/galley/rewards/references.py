"""Lets a run check its rows' reference answers against the built-in rewards before it trains."""

from collections.abc import Callable, Mapping
from typing import Any

from galley.rewards.maths import math_reference
from galley.rewards.text import reference_answer, reference_letter

# How each reward reads its reference, and what a model would write before and after it.
_READERS: dict[str, tuple[Callable[[Mapping[str, Any]], str], str, str]] = {
    "math_answer": (math_reference, "\\boxed{", "}"),
    "multiple_choice": (reference_letter, "Answer: ", ""),
    "exact_match": (reference_answer, "", ""),
}


def check_reference(function_name: str, row: Mapping[str, Any]) -> None:
    """Raises InputError if the named built-in reward cannot read the row's reference."""
    reference_as_response(function_name, row)


def reference_as_response(function_name: str, row: Mapping[str, Any]) -> str | None:
    """Returns the reference as a model would state it, or None if the reward uses no reference."""
    if function_name not in _READERS:
        return None
    read, before, after = _READERS[function_name]
    return before + read(row) + after

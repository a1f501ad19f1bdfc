"""Lets a run check its rows' reference answers against the built-in rewards before it trains."""

from collections.abc import Mapping
from typing import Any

from galley.rewards.text import reference_answer, reference_letter


def check_reference(function_name: str, row: Mapping[str, Any]) -> None:
    """Raises InputError if the named built-in reward cannot read the row's reference."""
    reference_as_response(function_name, row)


def reference_as_response(function_name: str, row: Mapping[str, Any]) -> str | None:
    """Returns the reference as a model would state it, or None if the reward uses no reference."""
    if function_name == "multiple_choice":
        return f"Answer: {reference_letter(row)}"
    if function_name in ("math_answer", "exact_match"):
        return reference_answer(row)
    return None

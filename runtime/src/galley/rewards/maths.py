"""The reward for mathematical answers."""

import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from galley.rewards.text import after_thinking, reference_answer

FINAL_ANSWER_MARK = "####"
TIME_LIMIT_SECONDS = 5
# A final answer stands at the end, and parsing a runaway response whole can take minutes.
TAIL_CHARACTERS = 4000


def math_answer(response: str, row: Mapping[str, Any]) -> float:
    """1 if the response's final answer equals `row["answer"]` mathematically, else 0.

    In both, what follows `####` is the answer, as in GSM8K.
    """
    from math_verify import parse, verify

    # math-verify's time limit is an alarm signal, which only the main thread may set.
    limit = TIME_LIMIT_SECONDS if threading.current_thread() is threading.main_thread() else None
    expected = _parse_reference(reference_answer(row), limit)
    final = after_thinking(response)[-TAIL_CHARACTERS:]
    marked = _marked_answer(final)
    given = parse(_as_formula(marked) if marked else final, parsing_timeout=limit)
    if _leaves_arithmetic_undone(given, expected):
        return 0.0
    return float(verify(expected, given, timeout_seconds=limit))


def _marked_answer(text: str) -> str | None:
    """The last line's answer after `####`. Elsewhere the mark is a Markdown heading."""
    _, mark, answer = text.strip().rpartition("\n")[2].rpartition(FINAL_ANSWER_MARK)
    return answer.strip() if mark else None


@lru_cache(maxsize=4096)
def _parse_reference(answer: str, limit: int | None) -> list[Any]:
    from math_verify import parse

    return list(parse(_as_formula(_marked_answer(answer) or answer), parsing_timeout=limit))


def _as_formula(answer: str) -> str:
    """Unboxed, math-verify would take only the first number of "2\\pi"."""
    is_marked_up = "\\boxed" in answer or answer.count("$") >= 2
    return answer if is_marked_up else f"\\boxed{{{answer}}}"


def _leaves_arithmetic_undone(given: list[Any], expected: list[Any]) -> bool:
    """math-verify takes "23 + 45" for 68, so a model could earn marks by echoing the question."""
    if not given or not expected or not getattr(expected[0], "is_Integer", False):
        return False
    operands = getattr(given[0], "args", ())
    is_operation = any(getattr(given[0], kind, False) for kind in ("is_Add", "is_Mul", "is_Pow"))
    is_percentage_or_sign = any(str(operand) in ("1/100", "-1") for operand in operands)
    return is_operation and (given[0].is_Add or not is_percentage_or_sign)

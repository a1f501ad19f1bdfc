"""Scores a response by whether its final answer equals the reference mathematically."""

import math
import re
from collections.abc import Mapping
from ctypes import c_float
from decimal import Decimal
from functools import lru_cache
from typing import Any

from galley.errors import InputError
from galley.rewards.answers import prose
from galley.rewards.answers.choices import chosen_letters
from galley.rewards.answers.equality import list_items, same_answer
from galley.rewards.answers.notation import WORD, comparable, formulas, normalize, plain_characters
from galley.rewards.answers.numbers import read_number
from galley.rewards.answers.statements import (
    Statement,
    boxes,
    final_answer,
    offered_together,
    sentences,
    statements,
)
from galley.rewards.text import readable_reply, reference_answer

QUESTION_FIELDS = ("prompt", "question", "problem", "instruction", "input", "body", "content")
MAX_REFERENCE_WORDS = 80
_LETTERS = re.compile(r"\(?([A-J]|(?=..)A?B?C?D?E?)\)?")
_SCALE_AFTER_A_BOX = re.compile(
    r"[ $]*(?:[万亿]+|(?:thousand|[mb]illion)\b|\\(?:times|cdot) *10\^(?:\{-?\d+\}|\d))"
)
# Words such as "Answer:", or the "(C)" that competition solutions put before a value.
_OPENING_OF_A_BOX = re.compile(
    r"^\\(?:text|math)\w*\{(?:[^{}]*(?:answer is|[Aa]nswer:|答案[是为:])|\([A-E]\))[\\ ~]*\}(?=.)"
)
_ASKS_IN_A_SCALE = re.compile(
    r"(?:多少|几)([万亿])|\b(?:in|how many) (dozen|thousand|million|billion)s?\b", re.I
)


def math_answer(response: str, row: Mapping[str, Any]) -> float:
    """Returns 1 if the response's final answer equals `row["answer"]` mathematically, else 0."""
    reference, text, question = math_reference(row), readable_reply(response), _question(row)
    expected = _normalize_reference(reference)
    if _repeats_whole(text, expected):
        return 1.0
    letters = _LETTERS.fullmatch(comparable(expected))
    if letters and letters[1] and chosen_letters(text, {}) == letters[1]:
        return 1.0
    stated = _stated_answer(text, expected, question)
    if "!" not in expected and f"{stated}}}" not in text:  # outside a box, "It is 7!" exclaims
        stated = stated.removesuffix("!")
    readings = [stated]
    if scale := _ASKS_IN_A_SCALE.search(question):  # asked for 多少万元, "14万元" is 14
        readings.append(stated.replace(scale[1] or scale[2].lower(), ""))
    return float(
        any(
            same_answer(given, each) and not _echoes(given, each, question)
            for given in map(normalize, readings)
            for each in _meanings(expected, text)
        )
    )


def math_reference(row: Mapping[str, Any]) -> str:
    """Returns the final answer in a row's reference, which may be a whole worked solution."""
    reference = reference_answer(row)
    if isinstance(value := row["answer"], float):
        # 0.1 + 0.2 is saved as 0.30000000000000004, and 0.1 in float32 as 0.10000000149011612.
        is_float32 = c_float(float(f"{value:.6g}")).value == value
        rounded = Decimal(f"{value:.{6 if is_float32 else 15}g}")
        is_noise = len(rounded.as_tuple().digits) < 12 and not value.is_integer()
        return format(rounded, "f") if is_noise else reference
    final = _final_reference(reference)
    is_missing = final.lower() in ("nan", "null", "n/a") or not re.search(
        r"\w|[^\0-~]|[<=>]", final
    )
    if is_missing or (len(final) > 200 and len(re.findall(WORD, final)) > MAX_REFERENCE_WORDS):
        raise InputError(
            f"the answer {reference!r:.80} holds no final answer that math_answer can find. Give "
            "the answer alone, in \\boxed{}, or after '####' on the last line."
        )
    return final


@lru_cache(maxsize=4096)
def _final_reference(reference: str) -> str:
    if not re.search(r"boxed|fbox|####|(?i:answer)|答", reference):
        return reference
    text = plain_characters(reference).strip()
    _, hashes, marked = text.rpartition("\n")[2].rpartition("####")
    if hashes:
        return marked.strip()
    found = [s for s in statements(text) if s.kind == "box"]
    if found:
        return _joined([statement.text for statement in offered_together(found, text)[0]])
    found = [s for s in statements(text) if s.kind != "choice" and not text[s.end :].strip(". ")]
    return found[-1].text if found else reference


_normalize_reference = lru_cache(maxsize=4096)(normalize)


def _meanings(expected: str, response: str) -> list[str]:
    """Returns the reference, and what may stand for one such as "The sum is 68." or "C. 68"."""
    if option := re.fullmatch(r"([A-D])\. (.+)", expected):
        # The letter is not enough where the response gives a value of its own after it.
        gives_a_value = re.search(rf"\b{option[1]}\. .+\Z", response)
        return [expected, option[2]] if gives_a_value else [expected, *option.groups()]
    sentence = re.fullmatch(r"[^\d=<>]*(?: is:? | are:? |是|为)(.*\d.*)", expected)
    return [expected, sentence[1]] if sentence else [expected]


def _question(row: Mapping[str, Any]) -> str:
    parts = [value for name, value in row.items() if name.lower() in QUESTION_FIELDS]
    turns = [turn for part in parts if isinstance(part, list) for turn in part]
    parts += [
        turn.get("content")
        for turn in turns
        if isinstance(turn, dict) and turn.get("role") == "user"
    ]
    return plain_characters("\n".join(part for part in parts if isinstance(part, str))[-4000:])


def _repeats_whole(text: str, expected: str) -> bool:
    """Returns True if the response, or its "Answer:" line with all below it, is the reference.

    This is how a reference of several sentences is met. A box is judged by itself, so that no
    response has two readings.
    """
    opening, _, rest = text.rpartition("Answer:")
    is_one_statement = len(sentences(rest.strip().rstrip("."))) == 1
    if len(rest) > 100 + 4 * len(expected) or (opening and is_one_statement) or any(boxes(rest)):
        return False
    return comparable(normalize(rest)) == comparable(expected)


def _stated_answer(text: str, expected: str, question: str) -> str:
    """Returns what the response finally answers, as a list if it offers several answers."""
    is_in_words = not prose.opens_with_value(expected)

    def is_answer(statement: Statement) -> bool:
        if is_in_words:
            return not prose.is_remark(statement.text)
        is_phrase = statement.kind in ("phrase", "choice")
        return (prose.opens_with_value if is_phrase else prose.has_value)(statement.text)

    def value(statement: Statement) -> str:
        if statement.kind == "box":
            return _OPENING_OF_A_BOX.sub("", statement.text)
        if comparable(normalize(statement.text)) == comparable(expected):
            return statement.text
        found = prose.has_value(expected) and prose.stated_value(statement.text, question)
        return found or prose.without_aside(statement.text)

    final = final_answer(text, is_answer)
    if isinstance(final, str):
        has_value = prose.has_value(expected)
        return (
            prose.concluding_value(final, question) if has_value else prose.concluding_words(final)
        )
    values = list(map(value, final.statements))
    if not all(values):
        return ""
    if final.statements[-1].kind == "box" and (scale := _SCALE_AFTER_A_BOX.match(final.after)):
        values[-1] += scale[0].replace("$", "")
    boxed, parts = [box.text for box in boxes(text)], len(list_items(expected))
    if values[-1:] == boxed[-1:] and len(list_items(normalize(values[-1]))) < parts == len(boxed):
        values = boxed  # the parts of the answer, each in a sentence of its own
    guesses = [prose.value_offered_before(final.before), prose.value_offered_after(final.after)]
    return _joined([*values, *filter(None, guesses)])


def _joined(values: list[str]) -> str:
    return ", ".join(dict.fromkeys(values))


def _echoes(given: str, expected: str, question: str) -> bool:
    """Returns True for a formula copied from the question, as in "Simplify" and "Factor" tasks."""
    characters = sorted(comparable(given))
    lists_options = re.search(r"\bA[.)].*\bB[.)]", question, re.S)
    if characters == sorted(comparable(expected)) or lists_options:
        return False
    if read_number(given):
        division = re.fullmatch(r"(?:\\frac\{)?(\d+)(?:\}\{|/)(\d+)\}?", comparable(given))
        if not division or math.gcd(int(division[1]), int(division[2])) == 1:
            return False
        written = (
            rf"(?<![\d.]){division[1]} ?(?:/|\\div|divided by|除以|\}}\{{) *{division[2]}(?!\d)"
        )
        return re.search(written, question) is not None
    has_operation = re.search(r".[-+*/^(]|\\(?:frac|sqrt|times|cdot)", given)
    return bool(has_operation) and any(
        sorted(comparable(normalize(formula))) == characters for formula in formulas(question)
    )

"""Defines the rewards that compare text, and reads reference answers for all built-in ones."""

import math
import re
import zlib
from collections.abc import Mapping
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from galley.data.options import read_options
from galley.errors import InputError
from galley.family.renderer import Renderer
from galley.rewards.answers.choices import Options, chosen_letters, letters_of_text, read_letters
from galley.rewards.answers.notation import plain_characters

# A final answer stands at the end, and a runaway response would be slow to search whole.
TAIL_CHARACTERS = 20_000
USUAL_LETTERS = "ABCDEFGHIJ"


def exact_match(response: str, row: Mapping[str, Any]) -> float:
    """Returns 1 if the response is `row["answer"]`, apart from white space around it."""
    expected, given = reference_answer(row), Renderer().parse_reply(response).text.strip()
    is_boolean = isinstance(_reference_values(row)[0], bool)
    return float((given.lower() if is_boolean else given) == expected)


def multiple_choice(response: str, row: Mapping[str, Any]) -> float:
    """Returns 1 if the response finally chooses the options of `row["answer"]`, and no other."""
    expected = reference_letter(row)
    return float(chosen_letters(readable_reply(response), _options(row)) == expected)


def format_match(response: str, row: Mapping[str, Any], pattern: str = r"\\boxed\{.+\}") -> float:
    """Returns 1 if the response holds the regular expression, whose `.` matches line breaks too."""
    return float(re.search(pattern, response, re.DOTALL) is not None)


def hashed(response: str, row: Mapping[str, Any]) -> float:
    """Returns noise from 0 to 1, so that random weights, which earn nothing, get a gradient."""
    return zlib.crc32(response.encode()) / 2**32


def readable_reply(response: str) -> str:
    """Returns the end of what a response says after its thinking, in plain characters."""
    text = plain_characters(Renderer().parse_reply(response).text.rstrip()[-TAIL_CHARACTERS:])
    text = re.sub(r"(?<![\w)}])\*\*([^*\n]+)\*\*(?!\w)", r"\1", text, flags=re.ASCII)  # bold
    text = re.sub(r"<<[^<>]{1,80}>>", "", text)  # the calculator notes that GSM8K teaches
    return re.sub(r"[^\S\n]+", " ", text).replace(" \n", "\n")


def reference_answer(row: Mapping[str, Any]) -> str:
    """Returns a row's one reference answer as text, or raises InputError."""
    first, *others = dict.fromkeys(map(_as_text, _reference_values(row)))
    if others:
        raise InputError(
            f"the answer {row['answer']!r:.80} is a list, which may mean all of these or any one. "
            "Join the parts of one answer with commas, or write a reward that accepts any one."
        )
    return first


def reference_letter(row: Mapping[str, Any]) -> str:
    """Returns the letters of a row's right options in alphabetical order, or raises InputError."""
    options = _options(row)
    letters = "".join(_letters_of(value, options) for value in _reference_values(row))
    return "".join(sorted(set(letters)))


def _reference_values(row: Mapping[str, Any]) -> list[Any]:
    answer = row.get("answer")
    values = list(answer) if isinstance(answer, list | tuple) else [answer]
    if not values or not all(map(_is_answer, values)):
        found = f"it holds {answer!r:.80}" if "answer" in row else f"found {', '.join(row)}"
        raise InputError(
            f"the reward needs text or a number in the field 'answer'; {found}. "
            "data.columns.answer names another field."
        )
    return values


def _is_answer(value: Any) -> bool:
    if isinstance(value, float | Decimal):
        return math.isfinite(value)
    return isinstance(value, int) or (isinstance(value, str) and bool(value.strip()))


def _as_text(value: str | int | float | Decimal) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):  # a column of numbers makes 72.0 of 72
        return format(Decimal(repr(value)).normalize(), "f")
    return format(value, "f") if isinstance(value, Decimal) else str(value).strip()


def _options(row: Mapping[str, Any]) -> Options:
    return dict(zip(ascii_uppercase, read_options(dict(row)).values(), strict=False))


def _letters_of(value: Any, options: Options) -> str:
    """Reads one reference as a letter, an index from 0, an option's text or several letters."""
    text, known = plain_characters(_as_text(value)), "".join(options) or USUAL_LETTERS
    named = letters_of_text(_as_text(value), options)
    letter = text.strip("().") if named else text.strip("().").upper()
    if letter in list(known):
        return letter
    if re.fullmatch(r"\d\d?", text) and int(text) < len(known):
        indexed = known[int(text)]
        if isinstance(value, str) and named and named != indexed:
            raise InputError(
                f"the answer {value!r} may be the index of option {indexed} or the text of "
                f"option {named[0]}. Write the letter instead."
            )
        return indexed
    if len(named) > 1:
        raise InputError(
            f"the answer {value!r:.80} is the text of options {', '.join(named)} alike."
        )
    letters = named or _written_letters(text, options)
    if not letters or not set(letters) <= set(known):
        raise InputError(
            f"the answer {value!r:.80} is no letter from A to {known[-1]}, nor its index from 0, "
            "nor the text of one of the row's options."
        )
    return letters


def _written_letters(text: str, options: Options) -> str:
    if re.fullmatch("[A-Z]+", text):  # "ACD" is three options, and "BAD" is a word
        return text if list(text) == sorted(set(text)) else ""
    if re.fullmatch(r"[a-z](?:[,; ]+[a-z])+", text):
        return read_letters(text.upper(), options)
    return chosen_letters(text, options)

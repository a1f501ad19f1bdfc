"""Reads the options of a multiple-choice question, and shows them under the letters A, B, C."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from galley.data.fields import Fields, decoded, is_blank
from galley.data.rows import Row
from galley.errors import InputError

OPTION_FIELDS = ("choices", "options", "answer_choices", "endings")
AFTER_LETTER = r"[.):\]：、．）]"  # noqa: RUF001 - Chinese punctuation
# One field to an option, by the field's name and the option's label.
OPTION_COLUMNS = [
    {f"{prefix}{label}": label.upper() for label in labels}
    for prefix in ("option_", "option", "choice_", "choice", "op")
    for labels in ("abcdefghij", "123456789")
    if prefix + labels[0] != "op1"  # an operand
]


def read_options(row: Row) -> dict[str, str]:
    """Returns the text of each option under the label that the row gives it."""
    fields = Fields(row)
    field = fields.first(OPTION_FIELDS)
    return parse_options(fields.get(field)) if field else options_in_columns(fields)


def parse_options(value: Any) -> dict[str, str]:
    """Reads a list, `{label: text}` or `{label: [...], text: [...]}`; of anything else, nothing."""
    value = decoded(value)
    if isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        value = {key: [item.get(key) for item in value] for key in ("label", "text")}
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):
        labels = value.get("label") or [None]
        value = dict(zip(labels, texts, strict=False)) if len({*labels}) == len(texts) else texts
    if isinstance(value, list):
        if len(value) > len(ascii_uppercase):
            raise InputError(f"it has {len(value)} options, which is more than A to Z.")
        value = _without_own_letters(dict(zip(ascii_uppercase, value, strict=False)))
    if not isinstance(value, dict) or not all(re.fullmatch(r"\w|\d\d", str(key)) for key in value):
        return {}
    return {} if any(isinstance(text, list | dict) for text in value.values()) else _as_text(value)


def options_in_columns(fields: Fields) -> dict[str, str]:
    """Reads options from fields such as A, B, C or option_a, option_b, and marks those as used."""
    # Fields named a and b, or just A and B, are more often the operands of a sum.
    letters = {letter: letter for letter in ascii_uppercase if fields.name(letter) == letter}
    for columns, fewest in ((letters, 3), *((columns, 2) for columns in OPTION_COLUMNS)):
        first = list(columns)[:fewest]
        if first and columns[first[0]] in "A1" and all(map(fields.has, first)):
            found = {}
            for name, label in columns.items():
                if not fields.has(name):
                    break
                found[label] = fields.use(name, "options")
            return _as_text(found)
    return {}


def show_options(options: Mapping[str, str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in _lettered(options).items())


def are_shown(options: Mapping[str, str], prompt: str) -> bool:
    """Returns True if the prompt lists these options already, each after its letter."""
    return all(
        re.search(
            rf"(?<![A-Za-z])(?i:{letter}){AFTER_LETTER}\W{{0,4}}{re.escape(text.strip())}", prompt
        )
        for letter, text in _lettered(options).items()
    )


def relabelled(answer: Any, options: Mapping[str, str]) -> Any:
    """Returns the answer's letter, if the row gives its options other labels, such as 1 to 4."""
    letters = dict(zip(options, ascii_uppercase, strict=False))
    if all(label == letter for label, letter in letters.items()):
        return answer
    label = str(answer).strip()
    if label.isdigit() and label not in letters and all(map(str.isdigit, letters)):
        raise InputError(f"the answer {label} is none of its options: {', '.join(letters)}.")
    return letters.get(label, answer)


def _lettered(options: Mapping[str, str]) -> dict[str, str]:
    return dict(zip(ascii_uppercase, options.values(), strict=False))


def _without_own_letters(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the letters off options such as `A) 21`, if every one begins with its own."""
    matches = {
        letter: re.fullmatch(rf"\s*\W?{letter}\s*{AFTER_LETTER}\s*(.+)", str(text), re.S | re.I)
        for letter, text in options.items()
    }
    bare = {letter: match[1] for letter, match in matches.items() if match}
    return bare if len(bare) == len(options) else options


def _as_text(options: Mapping[Any, Any]) -> dict[str, str]:
    """A table pads short questions with blank options at the end. Any other blank is a fault."""
    pairs = list(options.items())
    while pairs and is_blank(pairs[-1][1]):
        pairs.pop()
    for label, text in pairs:
        if is_blank(text) or not isinstance(text, str | int | float):
            raise InputError(f"its option {label} must be text or a number, not {text!r:.80}.")
    return {str(label): str(text) for label, text in pairs}

"""Reads the options of a multiple-choice question, and shows them under the letters A, B, C."""

import re
from collections.abc import Mapping
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from galley.data.fields import Fields, as_list, decoded, is_blank
from galley.data.rows import Row
from galley.errors import InputError
from galley.seeds import derive_seed

OPTION_FIELDS = ("choices", "options", "answer_choices", "endings", "question.choices")
AFTER_LETTER = r"[.):\]：、．）]"  # noqa: RUF001 - Chinese punctuation
LABEL = re.compile(r"(?:option|choice)?[ _(]?(\w|\d\d)[.)]?", re.IGNORECASE)
LABEL_SERIES = ("abcdefghij", "0123456789", "123456789")
COLUMN_PREFIXES = ("option_", "option", "choice_", "choice", "ending")
TEXT_KEYS = {"text", "value"}
DISTRACTOR_PREFIXES = ("incorrect_answer_", "distractor")


def read_options(row: Row) -> dict[str, str]:
    """Returns the text of each option under the label that the row gives it."""
    return find_options(fields := Fields(row)) or options_around_answer(fields)[0]


def find_options(fields: Fields, field: str | None = None) -> dict[str, str]:
    """Reads the options in this field or else the usual ones, and marks those as used."""
    if not (field := field or fields.first(OPTION_FIELDS)):
        return _options_in_columns(fields)
    if options := _parse_options(fields.get(field)):
        fields.use(field, "options")
    return options


def options_around_answer(fields: Fields) -> tuple[dict[str, str], str]:
    """Shuffles `correct_answer` among a row's wrong answers. Returns all, and the right letter."""
    wrong = [name for prefix in DISTRACTOR_PREFIXES for name in _series(fields, prefix, "123456")]
    if not wrong or fields.get("correct_answer") is None:
        return {}, ""
    texts = _as_text({name: fields.use(name, "options") for name in ("correct_answer", *wrong)})
    order = sorted(texts, key=lambda name: derive_seed(name, ascii(texts)))
    options = dict(zip(ascii_uppercase, (texts[name].strip() for name in order), strict=False))
    return options, ascii_uppercase[order.index("correct_answer")]


def _parse_options(value: Any) -> dict[str, str]:
    """Reads a list, `{label: text}` or `{label: [...], text: [...]}`; of anything else, nothing."""
    value = decoded(value)
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        # The `choices` of a logged API call are its responses.
        if len(value) < 2 or any("finish_reason" in i or not i.keys() & TEXT_KEYS for i in value):
            return {}
        value = {
            "label": [item.get("label", item.get("key")) for item in value],
            "text": [item.get("text", item.get("value")) for item in value],
        }
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):
        labels = [str(label) for label in as_list(value.get("label")) if label is not None]
        value = dict(zip(labels, texts, strict=False)) if len({*labels}) == len(texts) else texts
    if isinstance(value, list):
        if len(value) > len(ascii_uppercase):
            raise InputError(f"it has {len(value)} options, which is more than A to Z.")
        value = _without_own_letters(dict(zip(ascii_uppercase, value, strict=False)))
    if not isinstance(value, dict) or any(isinstance(t, list | dict) for t in value.values()):
        return {}
    options = {
        label[1]: text for key, text in value.items() if (label := LABEL.fullmatch(str(key)))
    }
    if len(options) < len(value):
        return {}
    if all(label.isascii() and label.isalpha() for label in options):  # so that B stays B
        options = {label.upper(): options[label] for label in sorted(options, key=str.upper)}
    return _as_text(options)


def _options_in_columns(fields: Fields) -> dict[str, str]:
    """Reads options from fields such as A, B, C or option_a, option_b."""
    # Fields named a, b and c may be operands, and answer1 to answer3 may all be right.
    is_lettered = fields.name("A") == "A" or fields.get("answer") in tuple("abcdefABCDEF")
    candidates = [
        *[("", ascii_lowercase, 3)] * is_lettered,
        ("op", LABEL_SERIES[0], 2),
        *((prefix, labels, 2) for prefix in COLUMN_PREFIXES for labels in LABEL_SERIES),
        *[("answer", LABEL_SERIES[1], 3)] * fields.has("label"),
    ]
    for prefix, labels, fewest in candidates:
        if len(names := _series(fields, prefix, labels)) >= fewest:
            return _as_text({name[-1].upper(): fields.use(name, "options") for name in names})
    return {}


def _series(fields: Fields, prefix: str, labels: str) -> list[str]:
    return list(takewhile(fields.has, (prefix + label for label in labels)))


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


def as_letter(answer: Any, options: Mapping[str, str]) -> Any:
    """Returns the letter that a label or an index stands for, and any other answer as it is."""
    answer = relabelled(answer, options)
    letters = {str(index): letter for index, letter in enumerate(_lettered(options))}
    return answer if answer in options.values() else letters.get(str(answer), answer)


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
    """Returns the options as text. Blanks at the end are padding, and any other is an error."""
    pairs = list(options.items())
    while pairs and is_blank(pairs[-1][1]):
        pairs.pop()
    for label, text in pairs:
        if is_blank(text) or not isinstance(text, str | int | float):
            raise InputError(f"its option {label} must be text or a number, not {text!r:.80}.")
    return {str(label): str(text) for label, text in pairs}

"""Decides whether a stated answer is the reference: lists, equations, units, then values."""

import re

from galley.rewards.answers.notation import (
    HIDDEN,
    comparable,
    hide_brackets,
    split_outside_brackets,
)
from galley.rewards.answers.numbers import GROUPED, read_number, same_number
from galley.rewards.answers.symbolic import approximate, same_formula
from galley.rewards.answers.units import split_unit

_SEPARATOR = r"(?:(?:(?<!\\)[,;]|\b(?:and|or)\b|或者?|和|且) ?)+"
_THOUSANDS = re.compile(rf"(?<![\d.])(?<!\d,)(?:{GROUPED})(?:\.\d+(?:,\d{{3}})*)?(?!,?\d)")
_EQUALS = r"(?<![<>!])=|\\approx|\\in(?![a-z])"
_NAME = re.compile(rf"(?:\\?[^\W\d_]|[_'{{}}|{HIDDEN}\ue000 ]|\({HIDDEN}*\))+")
_TRUTH = {
    **dict.fromkeys(("true", "yes", "是", "对", "正确"), True),
    **dict.fromkeys(("false", "no", "否", "不是", "错", "错误"), False),
}


def same_answer(given: str, reference: str) -> bool:
    """Returns True if a normalized answer says what a normalized reference says, and no more."""
    if comparable(given) == comparable(reference):
        return bool(given)
    if not given or sum(map(given.count, "([{")) > 50 + 2 * len(reference):
        return False
    stated, expected = list_items(given), list_items(reference)
    if len(expected) == 1:
        if all(_same_item(item, expected[0]) for item in stated):
            return True
        point = _bracketed(_sides(expected[0])[-1])
        is_bare = not given.endswith("}") and not re.search(r"\bor\b|或|\\pm", given)
        return bool(point and point[0] == "()" and is_bare and _in_order(stated, point[1]))
    names = {_sides(item)[0] for item in expected if len(_sides(item)) > 1}
    if len(names) == len(expected) and not any("=" in item for item in stated):
        point = _bracketed(given)
        return _in_order(point[1] if point and point[0] == "()" else stated, expected)
    if ";" in reference and not names:  # the blanks of a question, one after another
        return _in_order(stated, expected)
    if _is_relation(reference) and (_conjunction(given), _conjunction(reference)) in (
        ("and", "or"),
        ("or", "and"),
    ):
        return False
    return _in_any_order(stated, expected)


def list_items(text: str) -> list[str]:
    """Splits a list or a set into its items. An item with a plus-or-minus sign counts as two."""
    shown = hide_brackets(text)
    if re.fullmatch(rf"(?:\w ?= ?)?\\?\{{{HIDDEN}+\}}", shown) and not re.search("[|:]", text):
        inner = text[text.index("{") + 1 : -1].rstrip("\\ ")
        return _split(inner, has_thousands=", " in inner)
    return _split(text, has_thousands=True)


def _split(text: str, *, has_thousands: bool) -> list[str]:
    if read_number(text) and has_thousands:
        return [text]
    # "34 cups and plates" is one item.
    text = re.sub(r"(\d(?: [a-z]{3,})+) and(?=(?: [a-z]{3,})+$)", r"\1", text)
    if has_thousands:
        shown = hide_brackets(text)
        text = _THOUSANDS.sub(
            lambda m: m[0] if shown[m.start()] == HIDDEN else m[0].replace(",", ""), text
        )
    items = split_outside_brackets(text, _SEPARATOR)
    return [signed for item in items for signed in _both_signs(item)] if all(items) else [text]


def _both_signs(item: str) -> list[str]:
    if r"\pm" not in item:
        return [item]
    plus = re.sub(r"(^|[=({,] ?)\\pm ?", r"\1", item).replace(r"\pm", "+").replace(r"\mp", "-")
    return [plus, item.replace(r"\pm", "-").replace(r"\mp", "+")]


def _is_relation(text: str) -> bool:
    return re.search(r"[<>]|\\[lgn]e(?![a-z])", text) is not None


def _conjunction(text: str) -> str:
    return "or" if re.search(r"\bor\b|或", text) else "and" * bool(re.search(r"\band\b|且", text))


def _in_order(given: list[str], expected: list[str]) -> bool:
    return len(given) == len(expected) and all(map(_same_item, given, expected))


def _in_any_order(given: list[str], expected: list[str]) -> bool:
    if len(given) != len(expected):
        return False
    left = list(given)
    for item in expected:
        # Those that read alike come first, which spares most calls of math-verify.
        left.sort(key=lambda other: comparable(other) != comparable(item))
        match = next((other for other in left if _same_item(other, item)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _sides(item: str) -> list[str]:
    return split_outside_brackets(item, _EQUALS)


def _is_name(side: str) -> bool:
    return _NAME.fullmatch(hide_brackets(side)) is not None


def _has_variable(side: str) -> bool:
    return re.search(r"(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])", side) is not None


def _same_item(given: str, reference: str) -> bool:
    if comparable(given) == comparable(reference):
        return True
    stated, expected = _sides(given), _sides(reference)
    if len(stated) == len(expected) == 1:
        return _same_quantity(given, reference)
    if _is_relation(given) or _is_relation(reference):
        return same_formula(given.replace(r"\in ", "="), reference.replace(r"\in ", "="))
    if len(expected) == 1:
        return _gives_a_value(stated) and _ends_in(given, reference)
    if len(stated) == 1:
        is_value = _is_name(expected[0]) or not _has_variable(expected[0])
        return is_value and any(_same_quantity(given, value) for value in _values(reference))
    if len(expected) > 2:
        is_same_chain = _in_order(stated, expected)
        is_short = len(stated) == 2 and comparable(stated[0]) == comparable(expected[0])
        return is_same_chain or (is_short and _same_item(stated[1], reference))
    if _is_name(expected[0]) and comparable(stated[0]) == comparable(expected[0]):
        return _ends_in(given, expected[1])
    if not _has_variable(reference):
        return _in_order(stated, expected)
    return same_formula(given, reference)


def _gives_a_value(sides: list[str]) -> bool:
    """Returns False for an equation that is still to be solved, such as "2x + 3 = 5"."""
    left = sides[-2]
    if len(sides) > 2 or not _has_variable(left) or _is_name(left):
        return True
    is_unsolved = re.search(r"[-+] ?\d+$|^\d+ ?[-+]|^-?\d+ ?[a-z]$|^[a-z]\^\{\d\}$", left)
    return not is_unsolved and sides[-1] != "0"


def _ends_in(equation: str, reference: str) -> bool:
    return any(_same_quantity(value, reference) for value in _values(equation))


def _values(equation: str) -> list[str]:
    """Returns the last side of an equation, and the side before it if the last rounds that."""
    sides = _sides(equation)
    before, last = sides[-2:]
    rounded = read_number(split_unit(last).value)
    written = read_number(before)
    if r"\approx" in equation and rounded:
        exact = written.value if written else approximate(before)
        if exact is not None and rounded.rounds(exact):
            return [last, before]
    numbers = [number for side in sides if (number := read_number(side)) and number.last_place]
    is_false = rounded and not all(rounded.rounds(number.value) for number in numbers)
    return [] if is_false else [last]


def _same_quantity(given: str, reference: str) -> bool:
    expected = split_unit(reference)
    if expected.unit:
        stated = split_unit(given, "units")
    elif read_number(expected.value):
        stated = split_unit(given, "units after a space")
    else:
        stated = split_unit(given)
        if stated.unit:
            expected = split_unit(reference, "units")
    if stated.unit and expected.unit and stated.unit != expected.unit:
        return False
    return _same_value(stated.value.strip(), expected.value.strip())


def _same_value(given: str, reference: str) -> bool:
    first, second = comparable(given), comparable(reference)
    if first == second:
        return bool(first)
    if second.lower() in _TRUTH:
        return _TRUTH.get(first.lower()) == _TRUTH[second.lower()]
    if ":" in given and ":" in reference:  # 12:50 is not 6:25
        return False
    if given.endswith("%") or reference.endswith("%"):
        return _same_percentage(given, reference)
    stated, expected = read_number(given), read_number(reference)
    if stated and expected:
        return same_number(stated, expected)
    for decimal, formula in ((stated, reference), (expected, given)):
        if decimal and decimal.is_precise and re.search(r"\\(?:sqrt|pi|ln|log)|\be\b", formula):
            value = approximate(formula)
            return value is not None and decimal.rounds(value)
    if expected:
        # Anything else that equals a number is arithmetic left undone, but for a form like 1/2^9.
        is_power = re.fullmatch(
            r"\d+\^\{-\d+\}|\\frac\{\d+\}\{\d+\^\{\d+\}\}|\d+/\d+\^\{\d+\}", first
        )
        return bool(is_power) and expected.value.denominator > 1 and same_formula(given, reference)
    return _same_structure(given, reference)


def _same_percentage(given: str, reference: str) -> bool:
    stated, expected = (read_number(text.removesuffix("%")) for text in (given, reference))
    if not (stated and expected):
        return False
    if given.endswith("%") == reference.endswith("%"):
        return same_number(stated, expected)
    percent, plain = (stated, expected) if given.endswith("%") else (expected, stated)
    # References often leave the sign out, but a number up to 1 is a share: 0.5% is not 0.5.
    return percent.value == 100 * plain.value or (
        abs(plain.value) > 1 and same_number(percent, plain)
    )


def _bracketed(text: str) -> tuple[str, list[str]] | None:
    """Reads a point or an interval as its two brackets and the items between them."""
    if not re.fullmatch(rf"[(\[]{HIDDEN}+[)\]]", hide_brackets(text)):
        return None
    items = _split(text[1:-1], has_thousands=", " in text)
    return (text[0] + text[-1], items) if len(items) > 1 else None


def _same_structure(given: str, reference: str) -> bool:
    stated, expected = _bracketed(given), _bracketed(reference)
    if stated and expected:
        return stated[0] == expected[0] and _in_order(stated[1], expected[1])
    if given.endswith(r"\}") and reference.endswith(r"\}"):
        first, second = list_items(given), list_items(reference)
        if first != [given] and second != [reference]:
            return _in_any_order(first, second)
    return same_formula(given, reference)

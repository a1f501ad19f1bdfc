"""Reads a number in any usual notation as an exact value."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from galley.rewards.answers.notation import UPRIGHT

GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}"
"""Matches an integer with commas between its thousands, or between its lakhs and crores."""
ROUNDED_DIGITS = 6
ROUNDED_DECIMALS = 4
FLOAT_DIGITS = 15

_DECIMAL = rf"(?:(?:{GROUPED}|[1-9]\d{{0,2}}(?: \d{{3}})+|\d+)(?:\.\d*(?:[ ,]\d{{3}})*)?|\.\d+)"
_EXPONENT = r"[-+]? ?\d{1,5}"
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:(?:[eE]| [eE] ?)({_EXPONENT})"
    rf"| ?(?:\\times|\\cdot|[*xX]) ?10\^\{{({_EXPONENT})\}})?"
)
_CONTINENTAL = re.compile(r"[1-9]\d{0,2}(?:(?:\.\d{3}){2,}|(?:\.\d{3})+,\d\d?)")
_FRACTION = re.compile(r"\\frac\{(.+)\}\{(.+)\}|([^/:]+)[/:]([^/:]+)")
_MIXED = re.compile(r"(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+) ?/ ?(\d+))")
_REPEATING = re.compile(
    r"(\d*)\.(\d*)(?:\\(?:overline|bar)\{(\d+)\}|(\\dot\{\d\}(?:\d*\\dot\{\d\})?))"
)


@dataclass(frozen=True)
class Number:
    value: Fraction
    digits: int = 0
    """The significant digits of a number that was written as a decimal."""
    decimals: int = 0
    last_place: Fraction = Fraction(0)
    """The value of one in its last digit."""

    @property
    def is_precise(self) -> bool:
        """True if it has enough digits to stand for a value that no decimal writes exactly."""
        return self.digits >= ROUNDED_DIGITS and self.decimals >= ROUNDED_DECIMALS

    def rounds(self, value: Fraction) -> bool:
        """Returns True if `value`, rounded to this number's last place, is this number."""
        return 2 * abs(value - self.value) <= self.last_place


def read_number(text: str) -> Number | None:
    """Reads a normalized text that is one number. Arithmetic such as "4 * 17" is not one."""
    text = text.replace(f" {UPRIGHT}E ", "e").strip()
    if len(text) > 4000:  # beyond what Python converts to an integer
        return None
    sign, text = (-1, text[1:]) if text.startswith("-") else (1, text.removeprefix("+"))
    text = re.sub(r"^\(([^(),]*)\)$", r"\1", text.strip())
    number = _unsigned(text)
    if number is None:
        return None
    return Number(sign * number.value, number.digits, number.decimals, number.last_place)


def same_number(first: Number, second: Number) -> bool:
    """Returns True if two numbers are equal, or one is a precise rounding of the other."""
    return first.value == second.value or _stands_for(first, second) or _stands_for(second, first)


def _stands_for(decimal: Number, exact: Number) -> bool:
    denominator = exact.value.denominator
    never_ends = pow(10, denominator.bit_length(), denominator) != 0
    is_printed_float = exact.is_precise and decimal.digits < FLOAT_DIGITS <= exact.digits
    return decimal.is_precise and (never_ends or is_printed_float) and decimal.rounds(exact.value)


def _unsigned(text: str) -> Number | None:
    if _CONTINENTAL.fullmatch(text):
        text = text.replace(".", "").replace(",", ".")
    if match := _SCIENTIFIC.fullmatch(re.sub(r"^10\^", "1*10^", text)):
        written = Decimal(re.sub("[ ,]", "", match[1]))
        scale = Fraction(10) ** int((match[2] or match[3] or "0").replace(" ", ""))
        decimals = -int(written.as_tuple().exponent)
        digits = len(written.as_tuple().digits)
        return Number(Fraction(written) * scale, digits, decimals, scale / 10**decimals)
    if match := _MIXED.fullmatch(text):
        whole, top, bottom = map(int, filter(None, match.groups()))
        if top < bottom and not text.startswith(f"{whole} 0"):
            return Number(whole + Fraction(top, bottom))
    if match := _REPEATING.fullmatch(text):
        period = re.sub(r"\D", "", match[3] or match[4])
        tail = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(match[2]))
        return Number(Fraction(f"0{match[1]}.{match[2]}0") + tail)
    if match := _FRACTION.fullmatch(text):
        parts = [part for part in match.groups() if part]
        if not any(re.search(r"[/:]|\\frac", part) for part in parts):
            above, below = map(read_number, parts)
            if above and below and below.value:
                return Number(above.value / below.value)
    return None

# ruff: noqa: RUF001
"""Separates a value from the unit or the noun that follows it."""

import re
from dataclasses import dataclass
from typing import Literal

from galley.rewards.answers.notation import FUNCTIONS, HAN, UPRIGHT

BareLetters = Literal["variables", "units after a space", "units"]
MAX_UNIT_CHARACTERS = 120

# Each group spells one unit or one direction. Two different ones never name the same answer.
_SPELLINGS = """
mm millimeter millimetre 毫米; cm centimeter centimetre 厘米; dm decimeter 分米; m meter metre 米;
km kilometer kilometre 千米 公里; nm nanometer; inch inches 英寸; ft foot feet 英尺; yd yard;
mi mile 英里; mg milligram 毫克; g gram 克; kg kilogram 千克 公斤; 斤; ton tonne 吨; lb lbs pound;
oz ounce; mL ml milliliter millilitre 毫升; L liter litre 升; gal gallon; ms millisecond;
s sec second 秒 秒钟; min minute 分钟 分; h hr hrs hour 小时 时; day 天; week 周 星期;
month 月 个月; yr year 年 岁; ° deg degree 度; rad radian 弧度; ＄ dollar USD 美元; cent ¢;
¥ yuan 元; 角; € euro; mph; acre; ha hectare 公顷; N newton; J joule; kJ; W watt; kW; V volt;
K kelvin; A amp ampere; Hz; kHz; MHz; Pa; kPa; eV; keV; MeV; mol mole; ohm Ω;
am AM; pm PM; north; south; east; west; increase gain profit 增加; decrease loss 减少;
maximum; minimum; micron micrometer; angstrom
"""
UNITS = {name: group.split()[0] for group in _SPELLINGS.split(";") for name in group.split()}
_POWERS = {"square": "2", "sq": "2", "平方": "2", "cubic": "3", "立方": "3"}
_COULD_BE_VARIABLES = {"mg", "ms", "mi", "am", "ha", *(u for u in UNITS if len(u) == 1)}
_SHORT_WORDS = {"of", "in", "on", "at", "an", "to", "is", "it", "by", "up", "he", "we", "my"}
_TOKEN = re.compile(
    rf"{UPRIGHT}?[A-Za-z]+(?:['-][A-Za-z]+)*|[{HAN}]+|\^\{{-?\d\}}|[°¢€Ω/]|\\cdot|\\Omega|\S"
)
_HAN_UNIT = re.compile(
    "|".join(sorted((u for u in [*_POWERS, *UNITS] if not u.isascii()), key=len)[::-1])
)
# With one of these after it, the number before is no longer the answer.
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|nor|not|no|never|\w+n't|wrong|incorrect|false|maybe|perhaps|unless|plus|minus|ish"
    r"|squared|cubed|factorial|root|power|doubled?|tripled?|twice|halved|divided|multiplied|over"
    r"|half|halves|thirds?|fourths?|fifths?|tenths?|\w*(?:dred|sand|llion)(?:th)?s?|dozens?|least"
    rf"|most|than|negative|abcd?|xyz|{FUNCTIONS})\b"
    r"|^[多余万亿百的]|[或非错半]|不(?!同)|以[上下内]|左右"
    r"|的(?:平方|立方|倒数|相反数)|次方|阶乘"
)
_ORDINAL = re.compile(r"(\d+)(?:\^\{)?(?:st|nd|rd|th)\}?")
_VALUE_END = re.compile(
    r"(?:[\d})!]|\\pi(?![a-z]))"
    rf"(?= ?(?:[A-Za-z{HAN}{UPRIGHT}°¢€Ω]|\\Omega|/ ?[a-z]{{3}})| \(|\([^\d])"
)


@dataclass(frozen=True)
class Quantity:
    value: str
    unit: tuple[str, ...] = ()
    """The known units and their powers. It is empty for a noun such as "apples"."""


def split_unit(text: str, bare_letters: BareLetters = "variables") -> Quantity:
    """Takes the unit off a normalized answer. `bare_letters` says how to read the m of "5 m"."""
    currency: tuple[str, ...] = ()
    if match := re.match(r"(-?) ?([＄¥€£₹]) ?(.+)", text):
        text, currency = match[1] + match[3], (match[2],)
    if match := re.fullmatch(r"(\d+)_\{(\d+)\}", text):
        return Quantity(match[1], ("base", match[2]))
    if match := _ORDINAL.fullmatch(text.replace(UPRIGHT, "").replace(" ", "")):
        return Quantity(match[1])
    if match := re.fullmatch(r"(.+%) ?(\D+)", text):
        unit = _read_unit(f" {match[2]}", "variables")
        return Quantity(text) if unit is None else Quantity(match[1], unit)
    for end in _VALUE_END.finditer(text, max(0, len(text) - MAX_UNIT_CHARACTERS)):
        if (unit := _read_unit(text[end.end() :], bare_letters)) is not None:
            return Quantity(text[: end.end()], currency or unit)
    return Quantity(text, currency)


def _read_unit(suffix: str, bare_letters: BareLetters) -> tuple[str, ...] | None:
    """Returns the known units in a suffix, or None if it is not all units and harmless words."""
    if _CHANGES_THE_VALUE.search(suffix.strip().lower()):
        return None
    is_spaced = suffix.startswith((" ", "(", "/"))
    allows_letters = (
        bare_letters == "units"
        or (bare_letters == "units after a space" and suffix.startswith(" "))
        or suffix.startswith(" m/s")
    )
    tokens = _TOKEN.findall(re.sub(r"\b([ap])\.m\b\.?", r"\1m", re.sub(r"[(),]", " ", suffix)))
    unit: list[str] = []
    power = ""
    for position, token in enumerate(tokens):
        name = token.removeprefix(UPRIGHT).replace(r"\Omega", "Ω")
        known = UNITS.get(name) or (len(name) > 2 and UNITS.get(name.lower().removesuffix("s")))
        if name in _POWERS:
            power = _POWERS[name]
        elif re.match(f"[{HAN}]", name):
            for part in _HAN_UNIT.findall(name.replace("每", "")):
                unit += [] if part in _POWERS else [UNITS[part], power]
                power = _POWERS.get(part, "")
        elif known:
            is_bare = name in _COULD_BE_VARIABLES and name.isascii() and token == name
            if is_bare and not (position or allows_letters):
                return None
            unit += [known, power]
            power = ""
        elif name == "/" and len("".join(tokens[position + 1 :])) > 2:
            continue
        elif position and name[0] in "^/\\" and name != "\\":
            unit.append(name.strip("^{}") if name[0] == "^" else "")
        elif position and name in ("C", "F", "a", "I"):
            unit.append(name * (name in "CF"))
        elif not (is_spaced and _is_word(token)):
            return None
    return tuple(filter(None, unit)) if tokens else None


def _is_word(token: str) -> bool:
    if token.startswith(UPRIGHT):
        return len(token) > 2 or token[1] in "CFMT"
    return token in _SHORT_WORDS or (
        len(token) > 2 and bool(re.search("[aeiouy]|[A-Z]{2}s", token))
    )

# ruff: noqa: RUF001
"""Rewrites numbers that are spelled out, in English or Chinese, in digits."""

import re
from decimal import Decimal

_UNDER_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "half third quarter fifth sixth seventh eighth ninth tenth"
VALUES = {
    **{word: value for value, word in enumerate(_UNDER_TWENTY.split())},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
    **{digit: value for value, digit in enumerate("零一二三四五六七八九")},
    "〇": 0,
    "两": 2,
}
SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "十": 10,
    "百": 100,
    "千": 10**3,
    "万": 10**4,
    "萬": 10**4,
    "亿": 10**8,
    "億": 10**8,
}
DENOMINATORS = {word: value for value, word in enumerate(_ORDINALS.split(), 2)} | {"fourth": 4}

_DIGITS = r"(?<![\d.,])\d[\d,]{0,30}(?:\.\d{1,30})?"
_WORD = rf"(?:{'|'.join(filter(str.isascii, VALUES))})\b"
_SCALE = rf"(?:{'|'.join(filter(str.isascii, SCALES))})\b"
_UNDER_100 = rf"(?:(?:{_TENS.replace(' ', '|')})[ -])?{_WORD}"
ENGLISH = re.compile(
    rf"(?:{_DIGITS}(?= ?{_SCALE})|\b{_UNDER_100})(?: ?{_SCALE}(?: (?:and )?{_UNDER_100})?)*", re.I
)
_HAN_DIGIT = "[零〇一二两三四五六七八九]"
# In 千米 and 千克 the first character belongs to the unit, and 百分 begins a percentage.
_HAN_SCALE = "(?:[十万萬亿億]|百(?!分)|千(?![米克瓦焦帕卡]))"
CHINESE = re.compile(
    rf"(?:{_DIGITS} ?(?={_HAN_SCALE})|{_HAN_DIGIT}|十)"
    rf"(?:{_HAN_DIGIT}|{_HAN_SCALE}\d*|点(?={_HAN_DIGIT}))*"
)
# Any other character after a Chinese numeral makes it part of a word, as in 三角形.
_NOT_A_MEASURE = re.compile(
    "(?![个只本元米人天次张条件块岁倍棵辆台支朵名位页种年秒分小厘毫千克吨升度平立又或和])[一-鿿]"
)


def write_in_digits(text: str) -> str:
    """Rewrites "1.4万", "三分之一", "twenty-one" and "two thirds" as 14000, 1/3, 21 and 2/3."""
    counts_coins = re.search(r"\d quarters", text)
    text = ENGLISH.sub(lambda match: _total(re.findall(r"[\d,.]+|[a-z]+", match[0].lower())), text)
    text = re.sub(r"\b(\d+) and an? (?=half|third|quarter)", r"\1 1 ", text)
    text = re.sub(
        rf"\b(\d+)[ -]({'|'.join(DENOMINATORS)})s?$",
        lambda match: match[0] if counts_coins else f"{match[1]}/{DENOMINATORS[match[2]]}",
        text,
    )
    text = CHINESE.sub(_chinese, text)
    text = re.sub(r"百分之 ?([\d.]+)", r"\1%", text)
    text = re.sub(r"(?<!\d)(\d+)分之(\d+)", r"\2/\1", text)
    text = re.sub(r"(?<=\d) ?又 ?(?=\d+/\d|\\frac)", " ", text)
    return re.sub(r"(?:负|零下|^(?i:negative|minus) )(?=\d)", "-", text)


def _chinese(match: re.Match[str]) -> str:
    numeral = match[0]
    if not numeral[0].isdigit() and _NOT_A_MEASURE.match(match.string, match.end()):
        return numeral
    if re.search("十.*点|点.*十", numeral) and numeral.rindex("十") > numeral.index("点"):
        return numeral  # a time of day
    numeral = re.sub(
        f"{_HAN_DIGIT}{{3,}}$|(?<=点){_HAN_DIGIT}+",
        lambda digits: "".join(str(VALUES[digit]) for digit in digits[0]),
        numeral,
    )
    whole, point, rest = numeral.partition("点")
    tokens = re.findall(r"[\d,.]+|\S", whole)
    if point:
        decimals, *scales = re.findall(r"\d+|\S", rest)
        return _total([f"{_total(tokens)}.{decimals}", *scales])
    if re.search("[百千万萬][一二两三四五六七八九1-9]$", numeral):  # 一万五 is 15000
        tokens.append({100: "十", 1000: "百", 10000: "千"}[SCALES[numeral[-2]]])
    if re.search("[一二两三四五六七八九]{2}", numeral):
        return match[0]  # 三四个 is "three or four"
    return _total(tokens)


def _total(tokens: list[str]) -> str:
    """Adds up a numeral, in which a scale multiplies all the smaller terms before it."""
    terms: list[Decimal] = []
    for token in tokens:
        if token in SCALES:
            smaller = [terms.pop()] if terms else [Decimal(1)]
            if token == "十" and smaller[0] >= 100:
                terms, smaller = [*terms, *smaller], [Decimal(1)]
            while terms and terms[-1] < SCALES[token]:
                smaller.append(terms.pop())
            terms.append((sum(smaller, Decimal(0)) or Decimal(token == "十")) * SCALES[token])
        elif token in VALUES:
            terms.append(Decimal(VALUES[token]))
        elif token[0].isdigit():
            terms.append(Decimal(token.replace(",", "")))
    return format(sum(terms, Decimal(0)).normalize(), "f")

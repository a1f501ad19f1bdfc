# ruff: noqa: RUF001
"""Normalizes the many ways of typesetting an answer."""

import re
import unicodedata

from galley.rewards.answers.numerals import write_in_digits

HAN = "一-鿿"
FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp|sqrt|pi"
WORD = rf"(?:(?<![\\A-Za-z])(?!(?:{FUNCTIONS})\b)[A-Za-z]{{2,}}|[{HAN}])"
"""Matches a word of prose, and not a command, a function or a variable."""
UPRIGHT = "\ue000"
"""Stands before a letter or two that were set as text, which tells the unit m from a variable."""
HIDDEN = "\ue001"

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–—‐‑", "-"),
        "⁄": "/",
        "∶": ":",
        "’": "'",
        "、": ", ",
        "。": ". ",
        "【": "[",
        "】": "]",
        "×": r"\times ",
        "·": r"\cdot ",
        "⋅": r"\cdot ",
        "÷": r"\div ",
        "π": r"\pi ",
        "≤": r"\le ",
        "⩽": r"\le ",
        "≥": r"\ge ",
        "⩾": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "±": r"\pm ",
        "∞": r"\infty ",
        "∪": r"\cup ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
        "θ": r"\theta ",
        "α": r"\alpha ",
        "β": r"\beta ",
    }
)
_TEXT = re.compile(
    r"\\(?:text(?:bf|it|rm|normal|tt|sf)?|mbox|math(?:rm|bf|it|sf)|boldsymbol|bm|underline|boxed)"
    r" ?\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_SPACE = r"(?<!\\)\\[,;: ]|\\q?quad\b|~"
_BEFORE_TEXT = [
    (r"\\textcircled\{(\d)\}", r"(\1)"),
    (r"\\(?:text)?color\{\w+\}|^\\sim\b", ""),
    (r"\\mu ?(?:\\[,; ])?\\(?:text|mathrm)\{[ ~]?m\}|μm\b", " micron"),
    (r"Å|\\AA\b", " angstrom"),
    (r"\\\$", "＄"),
    (r"\$|(?<!\\)\\[()\[\]]|\\(?:displaystyle|rm|bf)\b|\\(?:left|right|[bB]igg?[lr]?)\b\.?", ""),
    (r"(?<![\w)}])\*\*([^*]+)\*\*(?!\w)", r"\1"),
    (r"(?<=\d)\\(?:mathrm|text)\{[eE]\}(?:\{([-+]?\d+)\}|([-+]?\d+))", r"e\1\2"),
    (r"^\*{1,3}(?=[^*])|(?<=[^*^{])\*{1,3}(?=\.?$)|`", ""),
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\[,;: ]|[~'_])(?=\d{3}(?!\d))", ","),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"\\!", ""),
    (_SPACE, " "),
]
_AFTER_TEXT = [
    (r"\s+", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\([lgn]e)q(?:slant)?(?![a-z])", r"\\\1"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\mid\b", "|"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\*\*", "^"),
    (r"\\%| ?\bper ?cent\b", "%"),
    (r" ?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
    (r"\b(?i:infinity)\b", r"\\infty"),
    (r"√ ?(\d+(?:\.\d+)?|[a-z]|\([^()]*\))|根号(\d+)", r"\\sqrt{\1\2}"),
    (rf"(?<![\\A-Za-z])({FUNCTIONS})(?![A-Za-z])(?!$)|(?<![\\A-Za-z])(pi)$", r"\\\1\2"),
    (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\\sqrt ?(\w)", r"\\sqrt{\1}"),
    (r"\\frac ?(\w)", r"\\frac{\1}"),
    (r"(\\frac ?\{[^{}]*\}) ?(\w)", r"\1{\2}"),
    (r"\^ ?\(([-+]?\d+)\)|\^ ?([-+]?\d+(?:\.\d+)?|[A-Za-z])", r"^{\1\2}"),
    (r"_ ?([A-Za-z\d])", r"_{\1}"),
    (r" ?([{^_]) ?| (\})", r"\1\2"),
]
_MATH = re.compile(
    r"\$\$.{1,2000}?\$\$|(?<!\\)\\\[(?:(?!(?<!\\)\\\[).)+?\\\]|\\\((?:(?!\\\().)+?\\\)"
    # A dollar sign before an amount, as in "$5 for 2 and $6", opens no formula.
    r"|(?<!\\)\$(?![\d,.]+ [A-Za-z]{2,}[ ,.])(?:\\\$|[^$\n]){1,2000}(?<!\\)\$(?!\d)",
    re.S,
)


def plain_characters(text: str) -> str:
    """Replaces full-width, superscript and mathematical characters by ASCII and LaTeX."""
    if text.isascii():
        return text
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+", lambda m: f"^{{{m[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[①-⑳]", r"(\g<0>)", text)
    text = re.sub(r"，(?!\d{3}(?!\d))|(?<!\d)，", ", ", text)
    text = re.sub("[\u200b-\u200d\u2060\ufeff\ue000\ue001]", "", text)
    text = re.sub("[✅✓✔☑⭐✨\ufe0f\U0001f300-\U0001faff]", "", text)  # ticks and emoji
    return unicodedata.normalize("NFKC", text).translate(_SYMBOLS)


def normalize(answer: str) -> str:
    """Returns an answer as bare LaTeX, without delimiters, fonts, spacing or a full stop."""
    text = plain_characters(answer).strip()
    for pattern, replacement in _BEFORE_TEXT:
        text = re.sub(pattern, replacement, text)
    for _ in range(3):
        text = _TEXT.sub(_unwrap, text)
    for pattern, replacement in _AFTER_TEXT:
        text = re.sub(pattern, replacement, text)
    text = re.sub(r"^([\"“'])(.*)[\"”']$", r"\2", text.strip().rstrip(".,; "))
    return write_in_digits(text)


def _unwrap(match: re.Match[str]) -> str:
    text = match[1]
    is_short = re.match(r" *(?![eid]\b|or\b)[A-Za-z]{1,2}\b", text)
    return f" {UPRIGHT}{text.strip()} " if is_short else f" {text} "


def comparable(normalized: str) -> str:
    """Returns a normalized answer in the form in which two that read alike are equal."""
    text = normalized.replace(UPRIGHT, "")
    text = re.sub(r"(?<![\\A-Za-z])(?:[A-Z][a-z]+|[A-Z]{3,}$)", lambda m: m[0].lower(), text)
    return re.sub(r"(?<!\d) +| +(?![\d ])", "", text)


def formulas(text: str) -> list[str]:
    """Returns the formulas of a text: those between delimiters, and what follows its words."""
    return [*_MATH.findall(text), re.split(rf"{WORD}:? ", text.strip(" .?"))[-1]]


def hide_formulas(text: str) -> str:
    """Blanks out each delimited formula, so that a pattern matches only in the prose around it."""
    return _MATH.sub(lambda match: HIDDEN * len(match[0]), text)


def hide_brackets(text: str) -> str:
    """Blanks out what stands in brackets, so that a pattern matches only at the top level."""
    depth, shown = 0, []
    for character in text:
        depth = max(0, depth - (character in ")]}"))
        shown.append(HIDDEN if depth else character)
        depth += character in "([{"
    return "".join(shown)


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Splits a text where the pattern `separator` matches at the top level."""
    cuts = [end for match in re.finditer(separator, hide_brackets(text)) for end in match.span()]
    ends = [0, *cuts, len(text)]
    return [text[start:end].strip() for start, end in zip(ends[::2], ends[1::2], strict=True)]

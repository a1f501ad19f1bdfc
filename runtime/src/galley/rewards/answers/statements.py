"""Finds where a response states its final answer: in a box, after "Answer:", and the like."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from galley.rewards.answers.notation import HIDDEN, WORD, hide_formulas

OR = (
    r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|else|either|versus|vs"
    r"|(?:could|might|may|can)(?: also| well)? be|also be|unless)\b"
    r"|或[者许]?|也可能|也许|还是|可能是|也可以是|要么"
)
"""Matches what offers another answer beside the first."""

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-z]) ?")
_LABEL = (
    r"(?:answers?|答案)[\]\"]?[*_ ]{0,4}(?::|(?=\n))|\[答案\]|\bans:"
    r"|(?:\bans(?:wer)?|答案|答:)[ .-]*(?=(?-i:\(?[A-J]\)?)\.?\s*\Z)"
)
_PHRASE = (
    r"(?:answers?(?: to (?:the|this|your) \w+| here| choice)?|(?:correct|final) result)[*_ ]{1,4}"
    r"(?:is|are|=|(?:would|should|must|will) be)(?![a-z'])|答案(?:应该?|就)?[是为]"
)
_CHOICE = (
    r"(?:(?:best|closest|correct|right|final|my) (?:option|choice)s?|(?:^|\bthe )(?:option|choice))"
    r"[* ]{0,3}(?:is\b|are\b|would be\b|:)"
    r"|\bI(?:'d|'ll| will| would)? (?:choose|pick|select|go with)\b"
    r"|(?:正确的?选项|正确的)[是为有]|(?<![不可])(?:故|应该?|所以|因此|我|答案|本题|^)选择?(?!项)"
)
_MARK = re.compile(
    rf"(?P<tag><answer>)|(?P<hashes>####(?=[^\n]*\s*\Z| ?-?[\d,.]*\d\n))"
    rf"|(?P<final>(?:final |最终)(?:{_LABEL}))"
    rf"|(?P<label>{_LABEL})|(?P<phrase>{_PHRASE})|(?P<choice>{_CHOICE})",
    re.I | re.M,
)
_SOMEONE_ELSES = re.compile(
    r"(?:\b(?:wrong|incorrect|tempting|common|naive|previous|if|whether|suppose|assume|check|verify"
    r"|checking|verifying|(?:some|might|may) (?:say|think))(?: that)?(?: the| our| my| this)? "
    r"|检验|验证|错误的?|如果|假设|若)$",
    re.I,
)
_SENTENCE_END = re.compile(
    r"(?<![ap]\.m)\.(?=[*\"]*(?:\s|$))|(?<![\d)\\])!|(?<=\d!) (?=[A-Z])|\?|\n"
)
_DENIED_BEFORE = re.compile(
    r"(?:(?:\bnot|n't|\bnever|\bcannot)(?: be| equal(?: to)?| quite)?"
    r"|\\neq?|(?<![\d)])!=|不(?:可能|会|应该)?是|不为|不等于|不选|并非"
    r"|答案(?:至少|至多|最多)是"
    r"|(?:n't|\bnot) (?:think|believe|say)(?: that)?(?: the| it is| it's)?|\bdoubt(?: that)? the"
    r"|\b(?:(?:less|more|greater|fewer|other|rather) than|instead of|anything but|except))"
    r"[\s$*(\\\[]*$",
    re.I,
)
_DENIED_AFTER = re.compile(
    r"[\s$*)\]\\]*\?|[\W_]*(?:(?:but|which|that|this|it|wait|hmm)\W+){0,3}"
    r"(?:(?:is|are|was|s|would be) "
    r"(?:wrong|incorrect|not (?:it\b|right|correct|the (?:\w+ )?answer))"
    r"|isn't (?:right|correct|the (?:\w+ )?answer)|是错|不正确|是不对|不是答案)",
    re.I,
)
_CORRECTION = re.compile(
    r"\b(?:no,? wait|wait,? no\b|(?<!\? )no, (?=it\b|the answer|actually)|scratch that|oops"
    r"|on second thought|just kidding"
    r"|(?<=[.,] )no, (?=\d|(?-i:[A-J])\W*$)|wait, (?=it(?:'s| is) \S+$)"
    r"|correction:|on reflection|wait,? I (?:forgot|missed)|hmm,? actually(?=,? \S+$)|I mean\b"
    r"|I (?:was wrong|slipped|mis(?:calculated|counted|read)|made an? (?:mistake|error))"
    r"|(?:wait|hmm|no),? (?:that|this)(?:'s| is) (?:wrong|incorrect|not (?:right|correct))"
    r"|actually,? (?=it(?:'s| is| should be)\b|no\b|\d|(?-i:[B-J])\b)|sorry,? (?=it\b|\d)"
    r"|I (?:don't|do not) know(?! if you)|I (?:cannot|can't) (?:tell|determine|decide|solve))"
    r"|(?:^|[,.!] ?)(?:不对|哦不)|更正|我?算错了|我错了|不知道|重新计算后?(?=, 结果[是为] ?\d)",
    re.I,
)
# The words before an answer that the response mentions, but does not hold.
_NOT_ITS_OWN = re.compile(
    r"(?:\b(?:if|without|had)\b.*\bwould\b|\bcommon (?:\w+ )?(?:mistake|error|answer)\b"
    r"|\b(?:students|people|some|many) (?:\w+ )?(?:think|say|answer)\b|(?:如果|若)不)[^.\n]*$",
    re.I,
)
_SECOND_GUESS = re.compile(r"\b(?:answer|it) (?:could|might|may)(?: also)? be\W*$", re.I)
_OPERATOR_BEFORE = re.compile(
    r"(?:(?:^|[$=:(]|\bis) ?-|[\w)}] ?\+ ?|\\sqrt\{|\\[dt]?frac(?:\{[^{}]*\})?\{)\Z"
)
_OPERATOR_AFTER = re.compile(r"(?: ?[+*/^] ?|-)\{?\d|\\(?:pi|sqrt)\b")
_FILLER = re.compile(
    r"^(?:[\s:*_]|\.\.\.|(?:clearly|definitely|probably|(?:most )?likely|therefore|thus|indeed),? "
    r"|not [^\s,]+(?:,? but|, it is|, it's) )*"
)
_ONLY_JOINS = re.compile(
    r"(?:[\s,;.$*&/()\[\]-]|\\(?:q?quad|text|[^a-z])|[{}]|\band\b|和|\d[.)] |\w(?:_\{?\w\}?)? ?="
    r"|\([a-z ]+\)|(?i:option|candidate|guess|possibility) \w:)*"
)
MAX_GAP = 60
"""Statements that are further apart, in characters, are not offered together."""
MAX_STATEMENTS = 50


@dataclass(frozen=True)
class Statement:
    """One place where a response gives an answer."""

    kind: str
    text: str
    start: int
    """Where its box or its opening words begin."""
    text_start: int
    end: int


@dataclass(frozen=True)
class FinalAnswer:
    """The statement that a response ends on, with those that it offers alongside."""

    statements: tuple[Statement, ...]
    before: str
    after: str
    is_hedged: bool = False
    """True if the statements are joined by "or" or its like, and not by a comma or "and"."""


def final_answer(text: str, is_answer: Callable[[Statement], bool]) -> FinalAnswer | str:
    """Returns the last stated answer, or else the part of the text that may still hold one.

    That part is all of a text that has no statement or boxes only part of a formula, what
    follows a correction, or nothing after a denial. `is_answer` tells "the answer is 5" from
    "the answer is easy to check".
    """
    found = [s for s in statements(text)[-MAX_STATEMENTS:] if _counts(s, text, is_answer)]
    if not found:
        return text
    while len(found) > 1 and _is_only_mentioned(found[-1], found[-2], text):
        found.pop()
    joined, is_hedged = offered_together(found, text)
    before, after = text[: joined[0].start], text[joined[-1].end :]
    rest = after if joined[-1].kind == "box" else text[joined[-1].text_start :]
    if (corrected := after_correction(rest)) != rest:
        return corrected
    if is_denied(before, after):
        return ""
    if joined[-1].kind == "box" and len(joined) == 1 and _is_an_operand(before, after):
        return text
    return FinalAnswer(tuple(joined), before, after, is_hedged)


def offered_together(found: list[Statement], text: str) -> tuple[list[Statement], bool]:
    """Returns the last statement with those listed before it, and whether "or" joins any two."""
    joined, is_hedged = found[-1:], False
    for statement in reversed(found[:-1]):
        gap = text[statement.end : joined[0].start]
        is_near = len(gap) <= MAX_GAP or _SECOND_GUESS.search(gap[-MAX_GAP:])
        if not is_near or _CORRECTION.search(gap):
            break
        offers_another = re.search(OR, gap, re.I) is not None
        is_listed = statement.kind == joined[0].kind and _ONLY_JOINS.fullmatch(gap)
        if not (offers_another or is_listed):
            break
        joined.insert(0, statement)
        is_hedged |= offers_another
    return joined, is_hedged


def after_correction(text: str) -> str:
    """Returns what follows the last "no, wait" or its like; all of a text that has none."""
    return text[max((match.end() for match in _CORRECTION.finditer(text)), default=0) :]


def is_denied(before: str, after: str) -> bool:
    """Returns True if the words around an answer deny it, or turn it into a question."""
    return bool(_DENIED_BEFORE.search(before[-MAX_GAP:]) or _DENIED_AFTER.match(after[:200]))


def statements(text: str) -> list[Statement]:
    """Returns the boxes and the marked answers of a text, in their order."""
    boxed = list(boxes(text))
    shown, marked = hide_formulas(text), []
    marks = list(_MARK.finditer(text))
    for mark, following in zip(marks, [*marks[1:], None], strict=False):
        statement = _marked(mark, text, shown, following.start() if following else len(text))
        is_about_a_box = any(b.start < statement.end and mark.start() < b.end for b in boxed)
        if not is_about_a_box and not _SOMEONE_ELSES.search(
            text[max(0, mark.start() - 30) : mark.start()]
        ):
            marked.append(statement)
    return sorted([*boxed, *marked], key=lambda statement: statement.start)


def boxes(text: str) -> Iterator[Statement]:
    """Yields each outermost box. One that is never closed is empty."""
    end = 0
    while box := _BOX.search(text, end):
        start = box.end()
        if text[start : start + 1] != "{":
            end = start + len(re.split(r"[\s$]", text[start : start + 100])[0])
            yield Statement("box", text[start:end], box.start(), start, end)
            continue
        depth, end, content = 0, len(text), ""
        for brace in re.compile(r"\\.|[{}]").finditer(text, start):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if not depth:
                end, content = brace.end(), text[start + 1 : brace.start()]
                break
        yield Statement("box", content.strip(), box.start(), start + 1, end)


def sentences(text: str) -> list[tuple[int, int]]:
    """Returns where each sentence starts and ends, without its closing mark."""
    ends = list(_SENTENCE_END.finditer(hide_formulas(text)))
    starts = [0, *(end.end() for end in ends)]
    return list(zip(starts, [*(end.start() for end in ends), len(text)], strict=True))


def _marked(mark: re.Match[str], text: str, shown: str, limit: int) -> Statement:
    rest = text[mark.end() : limit]
    start = limit - len(_FILLER.sub("", rest))
    statement = Statement(str(mark.lastgroup), "", mark.start(), start, limit)
    if mark["tag"]:
        content, closing, _ = text[start:limit].partition("</answer>")
        return replace(statement, text=content.strip(), end=start + len(content + closing))
    is_in_formula = shown[mark.start()] == HIDDEN
    stop = _SENTENCE_END.search(text if is_in_formula else shown, start, limit)
    end = stop.start() if stop else limit
    content = text[start:end]
    if quoted := mark[0].endswith('":') and re.match(r'"([^"]*)"|([^,}]*)', content):  # JSON
        content = quoted[1] or quoted[2] or ""
    elif is_in_formula:  # as in \text{Answer: } 5
        content = content.removeprefix("}")
    elif not stop and limit < len(text):  # "A or the answer is B": the next mark's words
        content = re.sub(rf"(?:\W|{OR}|\bthe\b)*$", "", content[:500])
        end = start + len(content)
    return replace(statement, text=content.strip(), end=end)


def _is_only_mentioned(statement: Statement, previous: Statement, text: str) -> bool:
    """Returns True for the 8 of "7, not 8" and of "7. Without the tax it would be 8"."""
    gap = text[previous.end : statement.text_start][-200:]
    if statement.kind in ("label", "final", "tag") or statement.text == previous.text:
        return False
    if re.search(rf"{OR}|\b(?:wait|but|so|therefore|thus)\b", gap, re.I) or _CORRECTION.search(gap):
        return False
    return bool(_NOT_ITS_OWN.search(gap) or is_denied(text[previous.end : statement.start], ""))


def _is_an_operand(before: str, after: str) -> bool:
    r"""Returns True if the text around a box makes it part of a formula, as in -\boxed{7}.

    A box before an equals sign, as in \boxed{7} + 1 = 8, fills in a blank and is the answer.
    """
    has_operator = _OPERATOR_BEFORE.search(before[-MAX_GAP:]) or _OPERATOR_AFTER.match(after)
    return bool(has_operator) and "=" not in after.partition("\n")[0]


def _counts(statement: Statement, text: str, is_answer: Callable[[Statement], bool]) -> bool:
    if statement.kind in ("box", "tag"):
        return True
    is_denial = re.match(r"not\b|neither\b|wrong\b|incorrect\b|unknown\b|不是", statement.text)
    ends_the_text = not text[statement.end :].strip(".*\n ")
    if is_denial:
        # "Answer: B. The answer is not A" leaves B standing.
        earlier = text[: statement.start]
        denied = statement.text[is_denial.end() :].strip(" $*()")
        return not denied or denied in earlier[-MAX_GAP:] or not _MARK.search(earlier)
    if statement.kind in ("label", "final") and ends_the_text and statement.text:
        return True
    # After "Answer:" may come the working, which ends in the answer.
    after = text[statement.end :]
    is_working = re.match(rf"{WORD}.*=", statement.text) and re.search(r"\d", after)
    is_item_number = statement.text == "1" and re.match(r"\. (?s:.*)\n2\. ", after)
    return not (is_working or is_item_number) and is_answer(statement)

"""Finds the value that a sentence arrives at, such as 14 in "So she has 14 apples left"."""

import re

from galley.rewards.answers.notation import HIDDEN, WORD, hide_brackets, hide_formulas, normalize
from galley.rewards.answers.numerals import CHINESE, ENGLISH, write_in_digits
from galley.rewards.answers.statements import OR, after_correction, is_denied, sentences
from galley.rewards.answers.units import split_unit

MAX_SENTENCE = 1500
_ROUGHLY = (
    r"(?:(?:about|approximately|roughly|around|exactly|just|only|simply|indeed|therefore|thus"
    r"|then|now|still|equal to|a total of|大?约[是为]?),? ?)"
)
# The words that lead up to a result.
_LEAD = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|gets?|got|gives?|obtain|yields?|has|have|had|makes?"
    r"|needs?|pays?|costs?|takes?|earns?|spends?|leaves?|(?:comes?|simplifies|evaluates) to"
    r"|result(?:s|ing) in|(?:calculated|computed) as"
    r"|adds? up to|total of|so|thus|hence|therefore)\b,?|'s\b|(?<!\d ):(?!\d)|=>|→"
    r"|等于|得到|剩下|需要|(?<!除)了|[是为得有剩共需])"
    rf"[ :*]*{_ROUGHLY}*",
    re.I,
)
# The start of a number or a formula. A letter begins a formula only if an operator follows it.
_VALUE = (
    rf"(?:[-+(\[{{$¥€£.*|√负<>] ?|根号|零下|negative |\\\$){{0,8}}"
    rf"(?:[\d{HIDDEN}]|\\[a-z{{]|(?:sqrt|pi|ln|log|infinity)\b"
    r"|(?<![A-Za-z])(?![aI] [a-z]{2}|[a-z]-[a-z]{3})"
    r"(?:[A-Za-z](?= ?[-+=^_<>/(\\]| [a-z]\b)|[a-z]{2,3}(?=[+^_]| [-+] [a-z\d]\b)))"
)
# "One" and 一 before a noun are more often an article than a count, and in 三个班种了120棵 the
# digits are the result.
_SPELLED = re.compile(
    r"(?!one (?!hundred|thousand|[mb]illion|half|third|quarter)[a-z]|一[^十百千万点 .,])"
    rf"(?:负|百分之|(?:negative|minus) )?(?:{ENGLISH.pattern}|(?![^,.]*\d){CHINESE.pattern})",
    re.I,
)
_LINKS = (
    "in|on|at|from|with|for|during|when|if|each|every|left|of|to|out"
    "|between|before|that|than|by|did|will|would|can|are|were|is|was|so"
)
_ASIDE = re.compile(
    # A reason, or a contrast.
    r"[,;(]? ?\b(?:because|since|which|where|as|after|rather than|instead of|i\.e)\b"
    r"|(?:[,(] ?| and | but )not\b| - (?=[A-Za-z]{3})|,? ?(?:因为|而不是|而非|其中)"
    # A further clause.
    rf"|[,;] ?(?!and\b|{OR})(?={WORD}[^=]*$)"
    # The rest of the sentence, but not the second half of "7 to 9" or of "7 at most".
    r"|(?! (?:at (?:lea|mo)st|to the (?:power|\w+th|\d)|(?:is|are) not (?!in|on)))"
    rf"(?:(?<=[a-z]{{2}})(?<! out)(?<! more)(?<! less) (?:{_LINKS})\b"
    rf"| (?:(?:for|when|if|with)\b|(?!out of \d)(?:{_LINKS}|more than) (?=[A-Za-z])))"
    # A rate, as in "$35 a week".
    r"|(?<! and) an? (?!half|third|quarter)(?=[a-z]{3})"
    # The working, in brackets.
    r"| \((?=\d+ [a-z]{3}|[\d ]+[-+*/][^)]*\d\)$)",
    re.I,
)
_NOT_A_RESULT = re.compile(
    r"(?:\b(?:step|problem|question|part|case|page|example|equation|figure|chapter|section|tried"
    r"|try|than|least|most|between|under|over|above|below|up to|if|suppose|assume|whether|sqrt"
    r"|(?:root|half|multiple|factor|divisor|power|square|cube|inverse|reciprocal|out) of"
    r"|twice|plus|minus|times|(?:multipl|divid)\w+ by|no|not|but)"
    r"|第|步骤|大于|小于|超过|至少|至多|最多|不到|如果|假设)[\s#$*(]*$",
    re.I,
)
_SUPPOSES = re.compile(
    r"\W*(?:(?:if|suppose|assume|let(?! us|'s)|what|is it|whether)\b|如果|假设).*?(?:, |then |$)",
    re.I,
)
_SECOND_GUESS = re.compile(
    rf"[\d{HIDDEN}].*(?:{OR})(?: it| the \w+)?(?: is|'s|是)?\W*$|不是.*\d,? ?就是$", re.I
)
_DOUBTS = re.compile(r"(?:n't|\bnot) (?:think|believe|true|sure)|\b(?:false|wrong) ", re.I)
_GOES_ON = re.compile(r"\W*(?:(?:then|next|now)\b|接下来|然后)", re.I)
_GIVES_UP = re.compile(r"\b(?:unknown|unclear|undetermined|cannot be determined)\b|无法确定", re.I)
_ALSO_POSSIBLE = re.compile(
    r"\W*?(?:(?:but|though|although) )?(-?\d[\d.,/]*) (?:is (?:also )?possible|also works)"
    r"|\W*second guess\W+(\d+)|[ .]*\n[-* ]*?(-?\d[\d,/]*)(?:\n|$)"
    # The second of two cases, as in "7 for odd n, 9 for even n".
    r"| (?P<link>for|when|if|in) [^,;]{1,40}?(?:[,;]|,? and) (-?\d[\d.,/]*) (?P=link) "
)


def has_value(text: str) -> bool:
    """Returns True if a text holds a number or a formula."""
    return bool(re.search(_VALUE, hide_formulas(text)) or _starts_with_value(text))


def opens_with_value(text: str) -> bool:
    """Returns True if a text begins with a value, or with a word such as "about" and a value."""
    opening = rf"^(?:{_ROUGHLY}|(?:either|between|at least|at most|probably|maybe|actually) )+"
    return _starts_with_value(re.sub(opening, "", text, flags=re.I))


def stated_value(sentence: str, question: str = "") -> str:
    """Returns the value that a stated answer gives, with its unit and any offered beside it."""
    if len(sentence) > MAX_SENTENCE:
        return ""
    sentence = re.sub(rf"^{_ROUGHLY}+", "", sentence.strip(), flags=re.I)
    claim = without_aside(sentence)
    goes_on_working = re.match(r"[^,;]*=", sentence[len(claim) :]) and not re.match(
        r"\W*(?:because|since|as|for|when|if|with|where|which|因为|\d)", sentence[len(claim) :]
    )
    is_result_later = goes_on_working or re.match(
        r" is (?:about |equal to )?[-$]?\d", sentence[len(claim) :]
    )
    if _starts_with_value(sentence) and not is_result_later and not _leads(claim):
        return claim
    return _conclusion(sentence, question)


def concluding_value(text: str, question: str) -> str:
    """Returns the value of the last sentence that has one, in a text that marks no answer."""
    text = after_correction(text)
    spans = [
        (start, end)
        for start, end in sentences(text)
        if re.search(rf"[\d{HIDDEN}]|\\[a-z]", hide_formulas(text[start:end]))
        or _leads(text[start:end])
        or (start == 0 and _starts_with_value(text.strip()))
    ]
    if not spans:
        return ""
    start, end = spans[-1]
    sentence, after = text[start:end].strip(), text[end:]
    repeats_the_question = len(sentence) > 12 and sentence in question
    is_item_number = re.fullmatch(r"\d\d?", sentence) and re.match(
        r"\. [A-Z][a-z]+ (?:the|up|all)", after
    )
    is_unfinished = is_item_number or _GOES_ON.match(after) or _GIVES_UP.search(text, start)
    if repeats_the_question or is_unfinished or is_denied("", after):
        return ""
    if len(spans) > 1:
        previous = text[slice(*spans[-2])].strip()
        is_list = all(re.fullmatch(r"[-* ]*[\d.,/]+", each) for each in (previous, sentence))
        if (is_list and previous != sentence) or re.match(rf"\W*(?:it )?(?:{OR})", sentence, re.I):
            return ""
    sentence = re.sub(
        r"\\(?:begin|end)\{(?:align|equation)\w*\*?\}|&(?= ?=)|\\\\(?= ?&=)", "", sentence
    )
    return _conclusion(sentence.strip(), question) if len(sentence) <= MAX_SENTENCE else ""


def concluding_words(text: str) -> str:
    """Returns the answer in words that a response of one sentence gives, as in "Yes, it is"."""
    text = after_correction(text).strip(" \n.!")
    if len(sentences(text)) > 1 or re.search(rf"{OR}|\byes\b.*\bno\b|\bno\b.*\byes\b", text, re.I):
        return ""
    return re.split(r" is | are ", re.split(r", | because ", text)[0])[-1]


def is_remark(stated: str) -> bool:
    """Returns True for the words after "the answer is" that comment on an answer."""
    return (
        re.match(
            r"(?:indeed |also )?(?:correct|right|helpful|clear|consistent|reasonable|正确|合理)",
            stated,
        )
        is not None
    )


def without_aside(text: str) -> str:
    """Cuts off a reason or a remark, as in "68, because ...", unless it offers another value."""
    shown = hide_formulas(text[:MAX_SENTENCE])
    top_level = hide_brackets(shown)
    for aside in _ASIDE.finditer(shown):
        if aside.start() and top_level[aside.start()] != HIDDEN:
            kept, rest = text[: aside.start()], text[aside.start() :]
            if is_denied("", rest) or re.fullmatch(r", (?:yes|no|true|false)", rest, re.I):
                return ""
            other = value_offered_after(rest, anywhere=True)
            return f"{kept} or {other}" if other else kept
    return text


def value_offered_after(after: str, *, anywhere: bool = False) -> str:
    """Returns the second guess in words that follow an answer, as in " or maybe 8"."""
    after = after[:200].lstrip("$")
    if another := _ALSO_POSSIBLE.match(after):
        return [group for group in another.groups() if group][-1]
    opening = r".*?" if anywhere else r"(?:\W|\\\w+)*(?P<unit>(?:[A-Za-z']+[ ,]+){0,3}?)"
    match = re.match(rf"{opening}(?:(?:{OR})[ ,}}]*(?:it is |it's |it |是)?)+", after, re.I)
    if not match or not _starts_with_value(rest := after[match.end() :]):
        return ""
    other = rest[: sentences(rest)[0][1]].rstrip(") ")
    # "120 minutes, or 2 hours" gives one answer in two units.
    unit, other_unit = (
        split_unit(normalize(text)).unit
        for text in (f"1 {match.groupdict().get('unit') or ''}", other)
    )
    if unit and other_unit and unit != other_unit:
        return ""
    return re.split(r" (?:if|when|in|as)\b", other)[0]


def value_offered_before(before: str) -> str:
    """Returns the first guess in words that lead up to an answer, as in "8 or maybe"."""
    # In "2x = 6, or x =" the word joins two steps, and in "x = 2 or x =" two answers.
    guess = r"(?<![-+*/^=\d.,{] )(?<![-+*/^=\d.,{])(?:(?P<name>\w) ?= ?)?(?P<value>-?\d[\d.,/]*?)"
    joins = rf"[\s$,(]*(?:(?:{OR})[\s$]*)+(?:\\\()?(?(name)(?P=name) ?=)\s*$"
    match = re.search(guess + joins, before[-80:], re.I)
    return match["value"] if match else ""


def _starts_with_value(text: str) -> bool:
    if re.match(_VALUE, hide_formulas(text)):
        return True
    return bool(_SPELLED.match(text) and re.match(r"-?\d", write_in_digits(text[:100])))


def _leads(sentence: str) -> list[re.Match[str]]:
    """Returns the words such as "is" and "gets" that stand directly before a value."""
    matches = _LEAD.finditer(hide_formulas(sentence))
    return [lead for lead in matches if _starts_with_value(sentence[lead.end() : lead.end() + 300])]


def _conclusion(sentence: str, question: str) -> str:
    """Returns the value after the last "is" or its like, or else the sentence's only new value."""
    if supposition := _SUPPOSES.match(sentence):
        sentence = sentence[supposition.end() :]
    reason = re.search(r",? (?:because|since)\b|,? ?因为", hide_formulas(sentence))
    claim = (
        sentence[: reason.start()] if reason and has_value(sentence[: reason.start()]) else sentence
    )
    leads, shown = _leads(claim), hide_formulas(claim)
    last_lead = leads[-1].end() if leads else 0
    if worked := re.match(rf".*{WORD}.*\d[^=]*(?<![<>!])= ?", shown[last_lead:]):
        start = last_lead + worked.end()  # as in "3 boxes * 4 = 12 apples"
        if re.search(rf"=.*(?:{OR})", shown[:start], re.I) or _DOUBTS.search(shown[:start]):
            return ""
        return without_aside(sentence[start:])
    if leads:
        start = leads[-1].end()
        is_second_guess = _SECOND_GUESS.search(hide_formulas(sentence)[:start])
        if is_second_guess or is_denied(sentence[: leads[-1].start()], ""):
            return ""
    else:
        start = 0 if _is_one_value(claim) else _start_of_only_value(claim, question)
    before = sentence[:start]
    if start < 0 or is_denied(before, "") or (not leads and _NOT_A_RESULT.search(before)):
        return ""
    return without_aside(sentence[start:])


def _is_one_value(sentence: str) -> bool:
    """Returns True for "68", "23 + 45 = 68" and "68 is the sum of 23 and 45"."""
    opening = re.split(r" is (?:the|my) ", hide_formulas(sentence))[0]
    return _starts_with_value(sentence) and not re.search(rf"{WORD}.*[\d{HIDDEN}]", opening)


def _start_of_only_value(sentence: str, question: str) -> int:
    """Returns where the one value that the question did not give begins, or -1."""
    shown = hide_formulas(sentence)
    values = list(re.finditer(rf"(?<![A-Za-z\d]){_VALUE}(?:(?!{WORD}).)*", shown))
    equations = [value for value in values if "=" in sentence[value.start() : value.end()]]
    if equations and not re.search(OR, shown, re.I):
        return equations[-1].start()
    if len(values) > 1 and not re.search(rf"{OR}|\d,? (?:and|to) \d", shown, re.I):
        given = set(re.findall(r"\d+(?:\.\d+)?", question))
        values = [v for v in values if v[0].strip(" $,") not in given]
    return values[0].start() if len(values) == 1 else -1

"""Reads which options of a multiple-choice question a text chooses."""

import re
from collections.abc import Mapping

from galley.rewards.answers.notation import HAN, UPRIGHT, comparable, normalize
from galley.rewards.answers.statements import OR, FinalAnswer, final_answer, is_denied, sentences

Options = Mapping[str, str]
"""The text of each option, under its letter. It is empty if the row does not give them."""

_NOUN = r"(?i:(?:the )?(?:options?|choices?|letter|answer) )|选项"
# "A" and "I" before a word are the article and the pronoun.
_NOT_A_WORD = r"(?![AI] (?!(?:is|and|or|because|since|as|but|not|are|which|would be)\b)[a-z])"
_LETTER = (
    rf"(?:{_NOUN})? ?[(\[]? ?{_NOT_A_WORD}(?:[A-J]{{2,10}}|[A-Z])(?![A-Za-z\d'^_]|-[a-z])"
    r" ?[)\]]?(?:选项|项)?"
)
_LETTERS = re.compile(
    rf"(?i:both )?{_LETTER}(?>(?:[,;&+ ]|and\b|as well as|[和与及]){{0,5}}{_LETTER}){{0,9}}"
)
# In "B) I and II" what follows the bracket is the option's text.
_LABEL = re.compile(r"\(?[A-Z]\)(?= (?:I\b|[A-J]{2,}\b|[A-J](?:,| and) ))")
_JUDGES = re.compile(
    r"\b(?:not|no|wrong|incorrect|false|than|unlike|while|whereas)\b|n't|[错不]", re.I
)
_REJECTS = re.compile(r" ?(?:(?:is|are) (?:too|wrong|incorrect|false|not)\b|[均都]?(?:错|不))")
_AFFIRMED = re.compile(
    rf"(?<![A-Za-z])(?P<letters>{_LETTERS.pattern}) ?(?:(?:is|are) (?:the |my )?"
    r"(?:correct|right|best|(?:final )?answer)\b(?! (?:only|if|about|that|in))"
    r"|是?正确|是答案|符合题意)"
)
_CONCLUDES = re.compile(
    r"(?:\b(?:it is|it's|(?:it )?(?:must|should) be|so|thus|therefore|hence"
    r"|(?:matches|is|corresponds to)(?= (?:option|choice)))\b|所以|因此|应该是)[,: ]*",
    re.I,
)
_ALSO_RIGHT = re.compile(
    r"\b([A-J])\)? ?(?:otherwise|is also (?:correct|right)|is (?:also )?possible|also works"
    r"|也[对可])"
)
_AFTER_OR = re.compile(rf"(?:{OR}|\b(?:if|whether|neither|nor))\W*$", re.I)


def chosen_letters(text: str, options: Options) -> str:
    """Returns the letters that a response finally chooses, in order; none if it hedges."""
    final = final_answer(text, lambda stated: _is_choice(stated.text, options))
    if isinstance(final, str):
        return _unmarked_choice(final, options)
    choices = [read_letters(statement.text, options) for statement in final.statements]
    if not all(choices) or (final.is_hedged and len(set(choices)) > 1):
        return ""
    letters = "".join(sorted(set("".join(choices))))
    return "" if _offers_another(final, letters, options) else letters


def read_letters(stated: str, options: Options) -> str:
    """Reads "B", "(B) Paris", "A and C" or the text of one option. Of "A or B" it reads nothing."""
    text = _plain(stated)
    named = letters_of_text(stated, options)
    is_a_letter = re.fullmatch(r"\(?[A-Z]\)?", text) and (
        not options or text.strip("()") in options
    )
    if len(named) == 1 and not is_a_letter:
        return named
    match = _LABEL.match(text) or _LETTERS.match(text)
    if not match:
        return ""
    # In "C; A and B are too small" only the first letter is chosen.
    if _REJECTS.match(text, match.end()) and (first := re.match(rf"{_LETTER}(?= ?[,;(])", text)):
        match = first
    letters = _letters_in(match[0])
    rest = text[match.end() :].lstrip(" .,:-")
    named = letters_of_text(rest, options)
    if named:
        return letters[0] if letters[0] in named else ""
    is_formula = re.match(
        r"[=<>^/|]|-[A-J]$|\\(?:[lgn]e|times|cdot|cup|cap)\b", text[match.end() :].lstrip()
    )
    if (
        (is_formula and not re.match("= ?-?\\d", rest))
        or (options and re.match(r"A [A-Z\d]\S* [a-z]", text))  # the article, as in "A 3% rise"
        or re.fullmatch(r" ?, ?-?[\d.]+", text[match.end() :])  # a list, as in "A, 12"
        or is_denied("", rest)
        or _names_another(rest, letters, options)
    ):
        return ""
    return letters


def letters_of_text(text: str, options: Options) -> str:
    """Returns the letters of the options that have this text."""
    exact = [letter for letter, option in options.items() if option.strip() == text.strip()]
    wanted = comparable(_plain(text)).casefold()
    return "".join(
        exact
        or (
            letter
            for letter, option in options.items()
            if wanted and comparable(_plain(option)).casefold() == wanted
        )
    )


def _plain(text: str) -> str:
    """Returns a text without its markup, and with a leading "(b)" or a lone "b" in upper case."""
    plain = " ".join(re.sub(f"[*{UPRIGHT}]", "", normalize(text[:2000])).split())
    return re.sub(r"^(?:option |choice )?([(\[]?[a-z](?:[)\]]|$))", lambda m: m[1].upper(), plain)


def _letters_in(match: str) -> str:
    return "".join(sorted(set(re.findall("[A-Z]", re.sub(f"{_NOUN}|Both", "", match)))))


def _is_choice(stated: str, options: Options) -> bool:
    text = re.sub(r"^(?:either|maybe|perhaps) ", "", _plain(stated))
    return bool(_LETTERS.match(text) or read_letters(stated, options))


def _names_another(rest: str, letters: str, options: Options) -> bool:
    """Returns True if the words after a choice offer another, or go on to list the options."""
    guesses = re.findall(rf"(?i:{OR})[ ,]*(?:it is |it's |also |是|选)?({_LETTER})", rest)
    if offered := re.match(rf"[ ,(]*(?:{OR}) ?(.+)", rest):
        guesses += letters_of_text(offered[1].rstrip(".)"), options)
    if guesses and _JUDGES.search(re.split(OR, rest)[0]):  # "B, not A or C"
        guesses = []
    guesses += _ALSO_RIGHT.findall(rest)
    if not _JUDGES.search(rest):
        guesses += re.findall(rf"(?:^|[\s,;])(\(?[A-J][.):]) ?[\w{HAN}\\-]", rest)
    return any(_letters_in(guess) not in letters for guess in guesses)


def _offers_another(final: FinalAnswer, letters: str, options: Options) -> bool:
    if guess := re.search(
        rf"(?<![A-Za-z])([A-J])[\s)$*,]*(?:(?:{OR})[\s$*]*)+$", final.before[-80:]
    ):
        return guess[1] not in letters
    after = final.after[:600]
    if re.match(rf"[ $]*(?:[,/&\n]|and) ?\(?(?![{letters}])[A-J]\)?(?:\.?\s*$|[,\n])", after):
        return True
    # The rest of the line counts, with the lines below it that carry on a list or a guess.
    below = rf"(?:\n\(?[A-J][.)] .*|\n+(?i:{OR}).*)*"
    line = re.match(rf".*{below}", after)
    rest = line[0] if line else ""
    is_label = re.fullmatch(r"\W*[A-Z]\W*", final.statements[-1].text) and rest.startswith(".")
    if is_label and (named := letters_of_text(rest.strip(". *"), options)):
        return letters not in named  # as in "A. Paris", where Paris is B
    rest = rest.replace(options.get(letters, "\0"), "")
    return _names_another(re.sub(r"[*$]", "", rest), letters, options)


def _unmarked_choice(text: str, options: Options) -> str:
    """Reads a response that marks no answer, but says which option is right or just names one."""
    text = re.sub(r"[*$]", "", text).strip(" \n,.:!")
    if not text:
        return ""
    if affirmed := list(_AFFIRMED.finditer(text)):
        if any(_is_doubted(text[: match.start()], text[match.end() :]) for match in affirmed):
            return ""
        return _letters_in(" ".join(match["letters"] for match in affirmed))
    if _is_only_a_choice(text, options):
        return read_letters(text, options)
    return _concluding_choice(text, options) or _choice_on_its_own_line(text, options)


def _is_doubted(before: str, after: str) -> bool:
    return bool(_AFTER_OR.search(before[-30:])) or is_denied(before, after)


def _is_only_a_choice(text: str, options: Options) -> bool:
    return bool(_LETTERS.fullmatch(_plain(text)) or letters_of_text(text, options))


def _concluding_choice(text: str, options: Options) -> str:
    """Reads a last sentence such as "So it must be B"."""
    start = sentences(text)[-1][0]
    leads = list(_CONCLUDES.finditer(text, start))
    if not leads or re.search(OR, text[max(0, start - 20) :], re.I):
        return ""
    stated = text[leads[-1].end() :]
    is_stated = _is_only_a_choice(stated, options) and not is_denied(text[: leads[-1].start()], "")
    return read_letters(stated, options) if is_stated else ""


def _choice_on_its_own_line(text: str, options: Options) -> str:
    """Reads a first or a last line such as "B. Paris", unless other lines list options too."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    opens_with_letter = (
        rf"\(?[A-Z](?:[.):]|$|,? (?:because|since)\b|, [{HAN}])|(?i:option) \(?[A-Z]\)?\.?$"
    )
    labelled = [line for line in lines if re.match(opens_with_letter, line)]
    if labelled == lines[:1]:
        return read_letters(text, options)
    is_last = labelled == lines[-1:] and not _is_doubted(" ".join(lines[:-1]), "")
    return read_letters(lines[-1], options) if is_last else ""

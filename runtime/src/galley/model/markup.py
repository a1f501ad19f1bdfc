"""Keeps text that spells a control token, such as the end of a turn, from becoming that token."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from galley.family.tool_calls import without_surrogates

# Unicode sets these two aside for a program's own use.
BREAK, LITERAL = "\ufdd0", "\ufdd1"


class Markup:
    """Puts a break into each of some tokens wherever a text spells it."""

    def __init__(self, tokens: Iterable[str]) -> None:
        rests = defaultdict(list)
        for token in sorted(tokens):
            if len(token) > 1:
                rests[re.escape(token[0])].append(re.escape(token[1:]))
        starts = [f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()]
        self._first_character = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with breaks in all of its strings."""
        if isinstance(value, str):
            text = without_surrogates(value).replace(BREAK, BREAK + LITERAL)
            return self._first_character.sub(rf"\g<0>{BREAK}", text)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value


def split_at_breaks(text: str) -> list[str]:
    """Returns the pieces of an escaped text. Encoded one by one, they give no escaped token."""
    pieces = re.split(f"{BREAK}(?!{LITERAL})", text)
    return [piece.replace(BREAK + LITERAL, BREAK) for piece in pieces]

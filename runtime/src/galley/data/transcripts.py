"""Reads a conversation that was written out as one text."""

import re
from typing import Any

CHATML_START = re.compile(r"(?:<\|im_end\|>)?\s*<\|im_start\|>(\w+)\n?")
# Each pattern finds the start of a turn, and captures its role.
TURN_STARTS = (
    CHATML_START,
    re.compile(r"\s*### ?(System|Human|User|Assistant):\s?"),
    re.compile(r"(?:\A\s*|\n\n)(System|Human|User|Assistant):\s?"),
    re.compile(
        r"(?:\A\s*|\n)(System|Human|User|Assistant|SYSTEM|HUMAN|USER|ASSISTANT"
        r"|FUNCTION(?= RESPONSE))(?: RESPONSE)?:\s?"
    ),
)
TURN_ENDS = ("<|endoftext|>", "<|im_end|>")
ONLY_TAGS = re.compile(r"(?:\s|</?\w+>)*")


def parse_transcript(text: str) -> list[dict[str, Any]]:
    """Returns the turns of a text that begins with a speaker and has an assistant's turn, or none.

    A transcript that is a prompt ends with an empty assistant turn.
    """
    for start in TURN_STARTS:
        if not start.match(text):
            continue
        _, *pieces = start.split(text)
        roles, texts = [role.lower() for role in pieces[::2]], list(map(_bare, pieces[1::2]))
        if start is CHATML_START and roles[-1] != "assistant":
            roles, texts = [*roles, "assistant"], [*texts, ""]
        if ONLY_TAGS.fullmatch(texts[-1]):  # a thinking block, which is the template's to open
            texts[-1] = ""
        if roles[0] != "assistant" and "assistant" in roles:
            return [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]
    return []


def as_last_turn(text: str) -> str:
    """Returns the text that goes on from a transcript, without the marks around a turn."""
    start = CHATML_START.match(text)
    return _bare(text[start.end() :] if start else text.removeprefix(" "))


def _bare(text: str) -> str:
    for end in TURN_ENDS:
        text = text.rstrip().removesuffix(end)
    return text.rstrip()

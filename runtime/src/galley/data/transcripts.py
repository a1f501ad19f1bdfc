"""Reads a conversation that was written out as one text."""

import re
from typing import Any

# Each pattern finds the start of a turn, and captures its role.
TURN_STARTS = (
    re.compile(r"(?:<\|im_end\|>)?\s*<\|im_start\|>(\w+)\n?"),
    re.compile(r"\s*### ?(System|Human|User|Assistant):\s?"),
    re.compile(r"(?:\A\s*|\n\n)(System|Human|User|Assistant):\s?"),
    re.compile(r"(?:\A\s*|\n)(System|Human|User|Assistant|SYSTEM|HUMAN|USER|ASSISTANT):\s?"),
)


def parse_transcript(text: str) -> list[dict[str, Any]]:
    """Returns the turns of a text that begins with a speaker and has an assistant's turn, or none.

    A transcript that is a prompt ends with an empty assistant turn.
    """
    for start in TURN_STARTS:
        if not start.match(text):
            continue
        _, *pieces = start.split(without_turn_end(text))
        roles = [role.lower() for role in pieces[::2]]
        if roles[0] != "assistant" and "assistant" in roles:
            pairs = zip(roles, pieces[1::2], strict=True)
            return [{"role": role, "content": content} for role, content in pairs]
    return []


def without_turn_end(text: str) -> str:
    """Takes off ChatML's closing token, which the chat template would write a second time."""
    bare = text.rstrip().removesuffix("<|im_end|>")
    return text if bare == text.rstrip() else bare

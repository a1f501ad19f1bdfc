"""Finds the answers that a run's summary shows, at the two ends of samples.jsonl."""

import json
import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

SAMPLE_CHARACTERS = 300
PROMPT_FIELDS = ("split", "set", "source", "row", "prompt")
"""These tell prompts apart. The lines of earlier releases have only some of them."""

Line = dict[str, Any]


def example_lines(file: Path) -> Iterator[str]:
    """Yields one prompt with its first and last answers. It picks by position, never by reward."""
    if not (answers := _first_and_last(file)):
        return
    yield f"Sample prompt: {_shorten(answers[0]['prompt'])}"
    for answer in {answer["step"]: answer for answer in answers}.values():
        reward = "" if answer["reward"] is None else f", reward {answer['reward']:g}"
        yield f"  step {answer['step']}{reward}: {_shorten(answer['response'])}"


def _first_and_last(file: Path) -> list[Line]:
    """Reads only the file's first line and its last step, since it may hold gigabytes."""
    if not (file.exists() and file.stat().st_size):
        return []
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as text:
        first, backwards = next(_parsed([text.readline()]), None), _parsed(_backwards(text))
        last = next(backwards, None)
        if not (first and last and first["split"] == "val"):
            return [last] if last else []
        fields = [field for field in PROMPT_FIELDS if field in first and field in last]
        step, answers = last["step"], [first]
        for line in takewhile(lambda line: line["step"] == step, _parsed(_backwards(text))):
            if all(line.get(field) == first[field] for field in fields):
                answers = [first, line]  # the group's first answer comes last
        return answers


def _backwards(text: mmap.mmap) -> Iterator[bytes]:
    end = len(text)
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        yield text[start:end]
        end = start


def _parsed(lines: Iterable[bytes]) -> Iterator[Line]:
    for line in lines:
        with suppress(ValueError):  # a crash may have left half a line
            yield json.loads(line)


def _shorten(text: str) -> str:
    return repr(text if len(text) <= SAMPLE_CHARACTERS else text[:SAMPLE_CHARACTERS] + "...")

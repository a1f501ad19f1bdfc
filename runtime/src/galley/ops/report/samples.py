"""Chooses the samples that fit in the page, from a samples.jsonl of any size.

One pass notes where each step's lines are, without parsing them. Steps are then read one at a time,
in an order that keeps them evenly spread, until the page's share is full.
"""

import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

from galley.errors import InputError
from galley.journal import parse_line
from galley.ops.report.embedding import COMPRESSION, PackedLines

LINE_START = re.compile(rb'\{"step": (\d+), "split": "(\w+)"(?:, "set": "((?:[^"\\]|\\.)*)")?')
# A step gives up groups so that at least about this many steps fit.
WANTED_STEPS = 24
VALIDATION_SHARE = 0.4


@dataclass
class Block:
    """Neighbouring lines of one step, split and validation set."""

    offset: int
    first_line: int
    lines: int = 0
    size: int = 0


@dataclass
class Split:
    """The groups of one split that the page holds, and how many samples the file has by step."""

    groups: PackedLines
    logged: dict[int, int] = field(default_factory=dict)


def choose_samples(path: Path, budget: int, wanted: Collection[int]) -> dict[str, Split]:
    """Packs whole groups into `budget` compressed bytes. The `wanted` steps are taken early."""
    if not path.is_file():
        return {}
    splits: dict[str, Split] = {}
    with path.open("rb") as file:
        index = _index(file)
        # Validation goes first, and leaves to training what it does not use.
        for name in sorted(index, reverse=True):
            is_last = len(splits) == len(index) - 1
            share = budget if is_last else int(budget * VALIDATION_SHARE)
            splits[name] = _pack(file, index[name], share, wanted)
            budget -= splits[name].groups.size
    return splits


def _index(file: BinaryIO) -> dict[str, dict[int, list[Block]]]:
    index: dict[str, dict[int, list[Block]]] = defaultdict(lambda: defaultdict(list))
    offset, current, block = 0, None, Block(0, 1)
    for number, line in enumerate(file, 1):
        if not line.endswith(b"\n"):  # the run is writing it
            break
        if match := LINE_START.match(line):
            key = int(match[1]), match[2].decode(), match[3]
        else:
            record = parse_line(line, f"{file.name}, line {number}")
            key = record["step"], record.get("split", "train"), _finite(record.get("set"))
        if key != current:
            current, block = key, Block(offset, number)
            index[key[1]][key[0]].append(block)
        block.lines += 1
        block.size += len(line)
        offset += len(line)
    return index


def _pack(
    file: BinaryIO, blocks: dict[int, list[Block]], budget: int, wanted: Collection[int]
) -> Split:
    logged = {step: sum(block.lines for block in blocks[step]) for step in sorted(blocks)}
    packed = PackedLines(budget)
    text_size = sum(block.size for step in blocks.values() for block in step)
    room = budget * COMPRESSION
    per_step = room // min(len(blocks), WANTED_STEPS)
    steps = list(logged)
    order = [steps[-1], steps[0], *sorted(logged.keys() & wanted), *_spread(steps)]

    def add(step: int, most_bytes: int) -> bool:
        # Each set gives its first groups, so that the same prompts are kept at every validation.
        return packed.add(
            group for block in blocks[step] for group in _groups(file, block, most_bytes)
        )

    for step in dict.fromkeys(order):
        per_block = room if text_size <= room else per_step // len(blocks[step])
        if not add(step, per_block):
            add(step, 0)
            break
    return Split(packed, logged)


def _spread(steps: Sequence[int]) -> Iterator[int]:
    """Yields the middle step, then the middles of both halves, and so on."""
    ranges = deque([(0, len(steps))])
    while ranges:
        start, end = ranges.popleft()
        if start < end:
            yield steps[middle := (start + end) // 2]
            ranges += [(start, middle), (middle + 1, end)]


def _groups(file: BinaryIO, block: Block, most_bytes: int) -> Iterator[dict[str, Any]]:
    """Yields a block's first group, and those after it that end within `most_bytes`."""
    file.seek(block.offset)
    numbers = range(block.first_line, block.first_line + block.lines)
    lines = (_finite(parse_line(file.readline(), f"{file.name}, line {n}")) for n in numbers)
    for place, (_, members) in enumerate(groupby(lines, _group_key)):
        group = list(members)
        if place and file.tell() - block.offset > most_bytes:
            return
        try:
            yield _group(group)
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{file.name} has a damaged sample at step {group[0]['step']}. Mend its line, or "
                "delete it."
            ) from None


def _group_key(line: dict[str, Any]) -> Any:
    """Earlier releases did not number groups, so in their lines a new prompt begins a group."""
    return line.get("prompt") if line.get("group") is None else line["group"]


def _group(lines: Sequence[dict[str, Any]]) -> dict[str, Any]:
    first = lines[0]
    return {
        **{key: first.get(key) for key in ("step", "set", "source", "row")},
        "prompt": _as_text(first.get("prompt")) or "",
        "answer": _as_text(first.get("answer")),
        "samples": [_sample(line) for line in lines],
    }


def _sample(line: dict[str, Any]) -> dict[str, Any]:
    kept = ("reward", "reward_parts", "correct", "advantage", "response_tokens", "stop_reason")
    sample = {key: line.get(key) for key in (*kept, "failure", "sequences")} | {
        "response": _as_text(line.get("response")) or "",
        "extra": _as_text(line.get("extra") or None),
        "messages": [_message(message) for message in line.get("messages") or ()] or None,
    }
    return {key: value for key, value in sample.items() if value is not None}


def _message(message: dict[str, Any]) -> dict[str, Any]:
    calls = [call.get("function") or call for call in message.get("tool_calls") or ()]
    return {
        **{key: _as_text(message.get(key)) for key in ("role", "name", "content")},
        "reasoning": _as_text(message.get("reasoning_content")),
        "calls": [f"{call.get('name')}({_as_text(call.get('arguments', ''))})" for call in calls],
    }


def _as_text(value: Any) -> str | None:
    """Spells out a JSON value here, since JavaScript would round a long integer."""
    is_spelt = value is None or isinstance(value, str)
    return value if is_spelt else json.dumps(value, ensure_ascii=False)


def _finite(value: Any) -> Any:
    """Replaces NaN and infinity at any depth by None, since a browser's JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

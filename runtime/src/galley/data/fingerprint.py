"""Fingerprints of a source's rows, so that a run does not resume on other data."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from galley.data.prompts import PromptSet
from galley.errors import InputError
from galley.files import file_digest

EVERY_ROW_UP_TO, SAMPLED_ROWS = 10_000, 1000


def table_changes(before: dict[str, Any], now: dict[str, Any], part: PromptSet) -> Iterator[str]:
    if before["count"] != now["count"]:
        yield f"it had {before['count']} rows, and has {now['count']}"
        return
    pairs = zip(_sampled(now["count"]), before["rows"], now["rows"], strict=True)
    if different := [index for index, old, new in pairs if old != new]:
        first = part.rows.where(different[0])
        yield f"{len(different)} of {len(now['rows'])} rows compared differ, first {first}"
    elif before["bytes"] != now["bytes"]:
        yield "its bytes differ"


def fingerprint_table(part: PromptSet) -> dict[str, Any]:
    """Where every row is compared, new line ends or spacing do not count as a change."""
    count, path = len(part.rows), Path(part.source.source)
    is_sampled_file = count > EVERY_ROW_UP_TO and path.is_file()
    rows = [_of_row(part, index) for index in _sampled(count)]
    return {"count": count, "rows": rows, "bytes": file_digest(path) if is_sampled_file else None}


def _of_row(part: PromptSet, index: int) -> int | None:
    try:
        return zlib.crc32(json.dumps(dict(part.rows[index]), sort_keys=True, default=str).encode())
    except InputError:  # reported if the run ever draws it
        return None


def _sampled(count: int) -> list[int]:
    size = count if count <= EVERY_ROW_UP_TO else SAMPLED_ROWS
    return [n * (count - 1) // max(size - 1, 1) for n in range(size)]

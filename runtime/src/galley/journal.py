"""Reads and writes JSONL files whose lines each belong to a step. NaN is stored as null."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from galley.errors import InputError
from galley.files import replacing_file


def read_journal(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        lines = [line for line in file if line.endswith(b"\n")]
    return [parse_line(line, f"{path}, line {number}") for number, line in enumerate(lines, 1)]


def append_to_journal(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    # Half a surrogate pair has no UTF-8, and its backslash form is JSON's own escape.
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        for record in records:
            file.write(json.dumps(with_nulls(record), ensure_ascii=False) + "\n")


def with_nulls(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the record with None in place of NaN and infinity, which JSON cannot hold."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }


def rewind_journal(path: Path, first_step: int) -> None:
    """Drops the steps that are about to run again, and a line that a crash left half written."""
    if not path.exists():
        return
    # It writes a new file, since the old one may be a link that another run's folder shares.
    with replacing_file(path) as scratch, path.open("rb") as file, scratch.open("wb") as kept:
        for number, line in enumerate(file, 1):
            if (
                not line.endswith(b"\n")
                or parse_line(line, f"{path}, line {number}")["step"] >= first_step
            ):
                break
            kept.write(line)


def parse_line(line: bytes, where: str) -> dict[str, Any]:
    """Returns the record on a line of a journal. `where` names the line in an error."""
    try:
        record = json.loads(line)
        return {"step": record["step"]} | {
            k: math.nan if v is None else v for k, v in record.items()
        }
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{where} is damaged. Mend that line, or delete it.") from None

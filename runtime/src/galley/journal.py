"""A JSONL file whose lines each belong to a step."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


def read_journal(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [json.loads(line) for line in file if line.endswith(b"\n")]


def append_to_journal(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def rewind_journal(path: Path, first_step: int) -> None:
    """Drops the steps that are about to run again, and a line that a crash left half written."""
    if not path.exists():
        return
    with path.open("rb+") as file:
        kept = 0
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] >= first_step:
                break
            kept += len(line)
        file.truncate(kept)

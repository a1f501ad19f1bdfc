"""Reads the rows of Weights & Biases' table of samples from samples.jsonl, as that grows."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NUMBER_COLUMNS = ("step", "group", "reward", "advantage", "response_tokens")
TEXT_COLUMNS = ("split", "set", "prompt", "answer", "response", "stop_reason", "failure")
COLUMNS = (*NUMBER_COLUMNS[:2], *TEXT_COLUMNS, *NUMBER_COLUMNS[2:])
MAX_ROWS = 32
"""A table has at most this many training samples, and as many of each validation set."""
MAX_CHARACTERS = 8000


class SampleTable:
    """Goes through the file once, so steps must be asked for in order."""

    def __init__(self, file: Path) -> None:
        self._file, self._offset = file, 0

    def rows_of(self, step: int) -> list[list[Any]]:
        rows = []
        counts: Counter[tuple[str, str | None]] = Counter()
        for line in self._lines_up_to(step):
            if line["step"] == step:
                counts[kind := (line["split"], line.get("set"))] += 1
                if counts[kind] <= MAX_ROWS:
                    rows.append([_cell(column, line.get(column)) for column in COLUMNS])
        return rows

    def skip_to_end(self) -> None:
        self._offset = self._file.stat().st_size if self._file.exists() else 0

    def _lines_up_to(self, step: int) -> Iterator[dict[str, Any]]:
        if not self._file.exists():
            return
        with self._file.open("rb") as file:
            file.seek(self._offset)
            for text in file:
                if (line := json.loads(text))["step"] > step:
                    return
                self._offset += len(text)
                yield line


def _cell(column: str, value: Any) -> Any:
    """Gives a column one type, as W&B requires. A long text keeps its start and its end."""
    if value is None or column in NUMBER_COLUMNS:
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"

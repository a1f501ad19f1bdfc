"""Tables of rows, read one row at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from galley.errors import InputError

Row = Mapping[str, Any]


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def where(self, index: int) -> str:
        """The row's place, as its owner would look it up."""
        ...


@dataclass(frozen=True)
class TableRows:
    name: str
    table: Sequence[Row]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Row:
        return self.table[index]

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"


class JsonLines:
    """Holds only each line's offset, so a large file costs little memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = np.fromiter(self._scan(), dtype=np.dtype((np.int64, 2)))

    def _scan(self) -> Iterator[tuple[int, int]]:
        offset = 0
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield number, offset
                offset += len(line)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        with self._path.open("rb") as file:
            file.seek(self._lines[index, 1])
            line = file.readline()
        try:
            row = json.loads(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise InputError(f"{self.where(index)} is not UTF-8. Save the file as UTF-8.") from None
        except json.JSONDecodeError as error:
            raise InputError(
                f"{self.where(index)} is not JSON: {error.msg} at column {error.pos + 1}. "
                "A JSONL file holds one whole object on each line."
            ) from None
        if not isinstance(row, dict):
            raise InputError(f"{self.where(index)} holds a {type(row).__name__}, not an object.")
        return row

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index, 0]}"

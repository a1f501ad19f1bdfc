"""Tables of rows, read one row at a time."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from galley.errors import InputError

Row = Mapping[str, Any]


def field_key(name: str) -> str:
    """Fields are found whatever their case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def where(self, index: int) -> str:
        """The row's place, as its owner would look it up."""
        ...


@dataclass(frozen=True)
class TableRows:
    name: str
    table: Sequence[Any]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Row:
        return _as_row(self.table[index], self.where(index))

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"


class TextRows(ABC):
    """Holds only each row's line and offset, so a large file costs little memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            if b"\r" in file.readline(2**16).rstrip(b"\r\n\0"):
                raise InputError(f"{path} ends its lines with CR alone. Save it with LF or CRLF.")
            file.seek(0)
            self._places = np.fromiter(self._scan(file), dtype=np.dtype((np.int64, 2)))

    @abstractmethod
    def _scan(self, file: BinaryIO) -> Iterator[tuple[int, int]]: ...

    @abstractmethod
    def _read(self, file: BinaryIO, line: int) -> Row: ...

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Row:
        line, offset = self._places[index].tolist()
        with self._path.open("rb") as file:
            file.seek(offset)
            return self._read(file, line)

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._places[index, 0]}"

    def _decode(self, raw: bytes, line: int) -> str:
        return _decode(raw, f"{self._path}, line {line}")


class JsonLines(TextRows):
    def _scan(self, file: BinaryIO) -> Iterator[tuple[int, int]]:
        offset = 0
        for number, line in enumerate(file, 1):
            if line.strip(b"\xef\xbb\xbf \t\r\n"):
                yield number, offset
            offset += len(line)

    def _read(self, file: BinaryIO, line: int) -> Row:
        where = f"{self._path}, line {line}"
        try:
            return _as_row(json.loads(self._decode(file.readline(), line)), where)
        except RecursionError:
            raise InputError(f"{where} is nested too deeply.") from None
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where} is not JSON: {error.msg} at column {error.pos + 1}. "
                "A JSONL file holds one whole object on each line."
            ) from None


def json_rows(path: Path) -> Rows:
    """A list of objects, bare or under one key. Files named .json often hold JSON lines too."""
    with path.open("rb") as file:
        first_lines = [file.readline(2**24).strip(b"\xef\xbb\xbf \t\r\n") for _ in range(2)]
    if all(line.startswith(b"{") and line.endswith(b"}") for line in first_lines):
        return JsonLines(path)
    try:
        content = json.loads(_decode(path.read_bytes(), str(path)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None
    options = content.values() if isinstance(content, dict) else [content]
    lists = [option for option in options if isinstance(option, list)]
    if len(lists) != 1:
        raise InputError(f"{path} must hold one list of rows, and holds {len(lists)}.")
    return TableRows(str(path), lists[0])


def _decode(raw: bytes, where: str) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{where} is not UTF-8. Save the file as UTF-8.") from None


def _as_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{where} holds a {type(value).__name__}, not an object.")
    return value

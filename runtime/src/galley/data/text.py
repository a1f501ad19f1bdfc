"""Reads the rows of JSON files, with an index of lines that CSV and TSV files use too.

The standard library parses each row when it is drawn. pyarrow and datasets would give a column one
type: they refuse a file whose answers are 7 and "1/2", or turn 7 into 7.0 and a date into a
timestamp. They also stop at a broken line, where a run has to name it and go on.
"""

import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from galley.data.rows import Row, Rows, TableRows, as_row, field_key
from galley.data.storage import Content
from galley.errors import InputError

BLANK = b"\xef\xbb\xbf \t\r\n"


class TextRows(ABC):
    """Holds only each row's line and offset, so a large file costs little memory."""

    def __init__(self, content: Content) -> None:
        self._content, self._path = content, content.path
        with content.open() as file:
            first_line = file.readline(2**16)
        if b"\0" in first_line:
            raise InputError(f"{self._path} is not UTF-8. Save the file as UTF-8.")
        if b"\r" in first_line.rstrip(b"\r\n"):
            raise InputError(f"{self._path} ends its lines with CR alone. Save it with LF or CRLF.")
        self._lines, self._offsets = array("q"), array("q")

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    def __len__(self) -> int:
        return len(self._lines)

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}"

    def _index(self, places: Iterable[tuple[int, int]]) -> None:
        """Records the line and the offset at which each row begins."""
        self._lines, self._offsets = array("q"), array("q")
        for line, offset in places:
            self._lines.append(line)
            self._offsets.append(offset)
        self._offsets.append(self._content.end)

    def _text(self, index: int) -> str:
        """Returns a row's text, with any blank lines after it."""
        raw = self._content.read(self._offsets[index], self._offsets[index + 1])
        return _decode(raw, self.where(index))


class JsonLines(TextRows):
    def __init__(self, content: Content) -> None:
        super().__init__(content)
        with content.open() as file:
            self._index(self._places(file))

    def __getitem__(self, index: int) -> Row:
        where = self.where(index)
        try:
            return as_row(json.loads(self._text(index).partition("\n")[0]), where)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where} is not JSON: {error.msg} at column {error.pos + 1}. "
                "A JSONL file holds one whole object on each line."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"{where} is nested too deeply, or has too long a number.") from None

    def _places(self, file: IO[bytes]) -> Iterator[tuple[int, int]]:
        offset = self._content.start
        for number, line in enumerate(file, 1):
            if line.strip(BLANK):
                yield number, offset
            offset += len(line)


def json_rows(content: Content, known_fields: Collection[str]) -> Rows:
    """Reads a .json file: JSON lines, one row, or a list of rows that is bare or under a key."""
    path = content.path
    with content.open() as file:
        lines = filter(
            None, (line.strip(BLANK) for line in iter(lambda: file.readline(2**24), b""))
        )
        first_lines = [next(lines, b"") for _ in range(2)]
    if not any(first_lines) or all(line[:1] + line[-1:] == b"{}" for line in first_lines):
        return JsonLines(content)
    try:
        value = json.loads(_decode(content.read(content.start, content.end), str(path)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply, or has too long a number.") from None
    if isinstance(value, list):
        return TableRows(str(path), value)
    lists = {key: item for key, item in as_row(value, str(path)).items() if isinstance(item, list)}
    if len(value) > 1 and all(item and _is_column(item) for item in value.values()):
        raise InputError(
            f"{path} holds a table column by column. Save it as a list of rows, in pandas with "
            'to_json(orient="records").'
        )
    holds_rows = any(_is_row(item[0], known_fields) for item in lists.values() if item)
    if _is_row(value, known_fields) and not holds_rows:
        return TableRows(str(path), [value])
    if len(lists) != 1:
        named = f" ({', '.join(lists)})" if lists else ""
        raise InputError(f"{path} must hold one list of rows, and holds {len(lists)}{named}.")
    return TableRows(str(path), next(iter(lists.values())))


def _is_row(value: Any, known_fields: Collection[str]) -> bool:
    """Returns True for an object that has a field which Galley reads, and is no chat message."""
    if not isinstance(value, dict) or {"role", "content"} <= value.keys():
        return False
    return any(field.partition(".")[0] in map(field_key, value) for field in known_fields)


def _is_column(value: Any) -> bool:
    """Returns True for a list of plain values, or an object whose keys are row numbers."""
    if isinstance(value, dict):
        return all(map(str.isdigit, value))
    return isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)


def _decode(raw: bytes, where: str) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{where} is not UTF-8. Save the file as UTF-8.") from None

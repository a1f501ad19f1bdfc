"""CSV and TSV files as spreadsheets save them. Every value stays text."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from galley.data.rows import Row, TextRows, field_key
from galley.errors import InputError

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20
LONGEST_FIELD = 2**30


class DelimitedRows(TextRows):
    def __init__(self, path: Path, known_fields: Collection[str]) -> None:
        csv.field_size_limit(LONGEST_FIELD)
        self._known_fields = known_fields
        super().__init__(path)

    def _scan(self, file: BinaryIO) -> Iterator[tuple[int, int]]:
        header_line = self._find_header(file)
        for line, offset, cells in self._records(file, header_line + 1):
            cells = _without_empty_end(cells)
            if len(cells) > len(self._header):
                raise InputError(
                    f"{self._path}, line {line} has {len(cells)} fields, and the header has "
                    f"{len(self._header)}. Put quotes around a value that holds "
                    f"{self._delimiter!r}."
                )
            if cells and cells != self._header:
                yield line, offset

    def _read(self, file: BinaryIO, line: int) -> Row:
        _, _, cells = next(self._records(file, line))
        pairs = zip(self._header, cells, strict=False)
        return {name.strip(): cell.strip() for name, cell in pairs if name.strip()}

    def _find_header(self, file: BinaryIO) -> int:
        """The first line that names a known field, past any titles. Leaves `file` after it."""
        lines = [self._decode(raw, n) for n, raw in enumerate(islice(file, MOST_TITLE_LINES), 1)]
        splits = [
            (number, delimiter, _without_empty_end(cells))
            for number, text in enumerate(lines, 1)
            for delimiter in DELIMITERS
            for cells in csv.reader(
                text.splitlines()[:1], delimiter=delimiter, skipinitialspace=True
            )
        ]

        def rank(split: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
            number, _, cells = split
            known = sum(field_key(cell) in self._known_fields for cell in cells)
            return min(known, 2), len(cells) > 1, -number, len(cells)

        number, self._delimiter, self._header = max(splits, key=rank, default=(0, ",", []))
        names = [field_key(name) for name in self._header if name.strip()]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{self._path}, line {number} has the column '{twice[0]}' twice.")
        file.seek(0)
        for _ in range(number):
            file.readline()
        return number

    def _records(self, file: BinaryIO, first_line: int) -> Iterator[tuple[int, int, list[str]]]:
        lines = (
            self._decode(raw, number).replace("\r\n", "\n")
            for number, raw in enumerate(iter(file.readline, b""), first_line)
        )
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        while True:
            line, offset = first_line + reader.line_num, file.tell()
            try:
                yield line, offset, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise InputError(f"{self._path}, line {line} has a stray quote: {error}.") from None


def _without_empty_end(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells

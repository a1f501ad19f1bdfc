"""Reads CSV and TSV files as spreadsheets and scripts save them. Every cell stays text.

The standard library's csv parses them. pyarrow's reader refuses a row that ends early and a space
before an opening quote, and counts rows where a message has to name the line.
"""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import IO, NamedTuple

from galley.data.rows import Row, field_key
from galley.data.storage import Content
from galley.data.text import TextRows
from galley.errors import InputError

logger = logging.getLogger(__name__)

MAX_TITLE_LINES = 20
LONGEST_FIELD = 2**30
MARKDOWN_FENCE = ["```"]


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


class _QuotesInDoubt(Exception):
    """A quote in a TSV fails to parse, or encloses lines that may be rows of their own."""

    def __init__(self, line: int, last_line: int, *, parses: bool) -> None:
        self.line, self.last_line, self.parses = line, last_line, parses


class DelimitedRows(TextRows):
    def __init__(self, content: Content, known_fields: Collection[str], *, is_tsv: bool) -> None:
        csv.field_size_limit(LONGEST_FIELD)
        super().__init__(content)
        with content.open() as file:
            head = [raw.decode("utf-8-sig", "replace") for raw in islice(file, MAX_TITLE_LINES)]
        self._header = _find_header(head, "\t,;|" if is_tsv else ",;\t|", known_fields)
        line, delimiter, names = self._header
        self._check_header(head)
        # A space after the header's delimiters shows that it only sets the columns apart.
        self._is_spaced = line > 0 and f"{delimiter} " in head[line - 1]
        self._quotes_are_text = False
        try:
            self._index(self._places(doubt_quotes=delimiter == "\t" and len(names) > 1))
        except _QuotesInDoubt as doubt:
            # A TSV that was only joined with tabs has a row on every line, and its quotes are text.
            self._quotes_are_text = self._every_line_is_a_row()
            if self._quotes_are_text and doubt.parses:
                logger.warning(
                    "%s, line %d opens a quote that would make one cell of the rows up to line "
                    "%d, so this file's quotes are read as text. If they do enclose cells, save "
                    "it as CSV.",
                    *(self._path, doubt.line, doubt.last_line),
                )
            self._index(self._places(doubt_quotes=False))

    def __getitem__(self, index: int) -> Row:
        names, delimiter = self._header.names, self._header.delimiter
        try:
            cells = self._cells(self._text(index))
        except csv.Error as error:
            raise InputError(self._stray_quote(self._lines[index], error)) from None
        if len(_without_empty_end(cells)) > len(names):
            cells = _with_thin_spaces(cells, delimiter)
        if len(_without_empty_end(cells)) > len(names):
            raise InputError(
                f"{self.where(index)} has {len(_without_empty_end(cells))} fields, and the header "
                f"has {len(names)}. Put quotes around a value that holds {delimiter!r}."
            )
        pairs = zip(names, cells + [""] * len(names), strict=False)
        return {name.strip(): cell for name, cell in pairs if name.strip()}

    def legacy_row(self, index: int) -> Row:
        """Returns a row as Galley 0.1 read it, for the checksums in its run folders."""
        cells = self._cells(self._text(index).replace("\r\n", "\n"))
        pairs = zip(self._header.names, cells, strict=False)
        return {name.strip(): cell.strip() for name, cell in pairs if name.strip()}

    def _reader(self, lines: Iterable[str], *, keep_spaces: bool = False) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self._header.delimiter,
            quoting=csv.QUOTE_NONE if self._quotes_are_text else csv.QUOTE_MINIMAL,
            skipinitialspace=not keep_spaces,
            strict=not keep_spaces,
        )

    def _cells(self, text: str) -> list[str]:
        """Splits a row. Spaces that begin a cell are kept, unless they lead up to its quote."""
        cells = next(self._reader(io.StringIO(text, newline="\n")))
        if self._is_spaced:
            return cells
        written = next(self._reader(io.StringIO(text, newline="\n"), keep_spaces=True))
        agree = [cell.lstrip(" ") for cell in written] == [cell.lstrip(" ") for cell in cells]
        return written if agree else cells

    def _places(self, *, doubt_quotes: bool) -> Iterator[tuple[int, int]]:
        """Yields the line and offset of each row. Blank rows and repeats of the header are none."""
        no_rows: list[list[str]] = [[], self._header.names, MARKDOWN_FENCE]
        line, offset, lone_line = 0, self._content.start, 0

        def lines(file: IO[bytes]) -> Iterator[str]:
            nonlocal line, offset
            for raw in file:
                line, offset = line + 1, offset + len(raw)
                yield raw.decode("utf-8", "replace").removeprefix("\ufeff")

        with self._content.open() as file:
            list(islice(lines(file), self._header.line))
            reader = self._reader(lines(file))
            while offset < self._content.end:
                first_line, first_offset = line + 1, offset
                try:
                    cells = next(reader)
                except csv.Error as error:
                    if doubt_quotes:
                        raise _QuotesInDoubt(first_line, line, parses=False) from None
                    if line > first_line:  # nothing tells where the rows after it begin
                        raise InputError(self._stray_quote(first_line, error)) from None
                    yield first_line, first_offset  # a bad row, which is named when it is read
                    continue
                # A line that begins with a tab is indented text in a cell, and no row.
                if line > first_line and doubt_quotes and not any("\n\t" in c for c in cells):
                    raise _QuotesInDoubt(first_line, line, parses=True)
                if _without_empty_end(cells) not in no_rows:
                    yield first_line, first_offset
                    lone_line = lone_line or (first_line if len(cells) == 1 else 0)
        if lone_line and len(self._header.names) > 1:
            logger.warning(
                "%s, line %d has one field, and the header has %d. It is read as a row: delete it "
                "if it is a note.",
                *(self._path, lone_line, len(self._header.names)),
            )

    def _every_line_is_a_row(self) -> bool:
        tabs = len(self._header.names) - 1
        with self._content.open() as file:
            lines = islice(file, self._header.line, None)
            return all(line.count(b"\t") >= tabs or not line.strip() for line in lines)

    def _check_header(self, head: list[str]) -> None:
        line, _, names = self._header
        if any("\N{REPLACEMENT CHARACTER}" in name for name in names):
            raise InputError(f"{self._path}, line {line} is not UTF-8. Save the file as UTF-8.")
        keys = [field_key(name) for name in names if name.strip()]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"{self._path}, line {line} has the column '{twice[0]}' twice.")
        if any(text.strip() for text in head[: line - 1]):
            logger.warning(
                "%s: line %d is read as the header, and what is above it is left out.",
                *(self._path, line),
            )

    def _stray_quote(self, line: int, error: csv.Error) -> str:
        return (
            f"{self._path}, line {line} has a stray quote: {error}. Put quotes around a whole "
            "value, and double those inside it."
        )


def _find_header(head: list[str], delimiters: str, known_fields: Collection[str]) -> Header:
    """Returns the first line that names the most known fields, past any titles."""

    def rank(header: Header) -> tuple[int, bool, int, int]:
        known = sum(field_key(name) in known_fields for name in header.names)
        return min(known, 2), len(header.names) > 1, -header.line, len(header.names)

    best, inside_cells = Header(0, ",", []), set[int]()
    for number, text in enumerate(head, 1):
        for delimiter in () if number in inside_cells else delimiters:
            reader = csv.reader(text.splitlines()[:1], delimiter=delimiter, skipinitialspace=True)
            header = Header(number, delimiter, _without_empty_end(next(reader, [])))
            if not best.line or rank(header) > rank(best):
                best = header
        if best.line == number and rank(best)[0]:
            inside_cells = _lines_inside_cells(head, best)
    return best


def _lines_inside_cells(head: list[str], header: Header) -> set[int]:
    """Returns the lines below a header that go on with a quoted cell, and so are no header."""
    lines = (text.replace("\r", "") for text in head[header.line :])
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    starts = {header.line + 1, *(header.line + reader.line_num + 1 for _ in reader)}
    return set(range(header.line + 1, len(head) + 1)) - starts


def _with_thin_spaces(cells: list[str], delimiter: str) -> list[str]:
    r"""Rejoins a number that was cut at one of LaTeX's spaces, such as an unquoted `12\,500`."""
    joined = cells[:1]
    for cell in cells[1:]:
        if delimiter in ",;" and re.search(r"\d\\$", joined[-1]) and re.match(r"\d{3}", cell):
            joined[-1] += delimiter + cell
        else:
            joined.append(cell)
    return joined


def _without_empty_end(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells

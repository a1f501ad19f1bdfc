"""Defines the tables that give one row at a time, whatever their format."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

from galley.errors import InputError
from galley.files import file_digest

Row = Mapping[str, Any]


def field_key(name: str) -> str:
    """Returns the form in which field names are compared: any case and spacing is the same."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row:
        """Returns a row. An InputError concerns this row alone, and begins with its place."""
        ...

    def where(self, index: int) -> str:
        """Returns the row's place, as its owner would look it up."""
        ...


@dataclass(frozen=True)
class TableRows:
    """Reads the rows of a list or a `datasets.Dataset`."""

    name: str
    table: Sequence[Any]
    row_type: Callable[[Row], Row] = dict

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Row:
        return self.row_type(as_row(self.table[index], self.where(index)))

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"


class JoinedRows:
    """Joins the shards of a source into one table. Each shard is read by its own columns."""

    def __init__(self, shards: Sequence[Rows], files: Sequence[Path]) -> None:
        self.shards, self.files = shards, files
        self._starts = [0, *accumulate(map(len, shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        shard, own_index = self.locate(index)
        return shard[own_index]

    def where(self, index: int) -> str:
        shard, own_index = self.locate(index)
        return shard.where(own_index)

    def locate(self, index: int) -> tuple[Rows, int]:
        """Returns the shard that holds a row, and the row's index there."""
        number = bisect_right(self._starts, index) - 1
        return self.shards[number], index - self._starts[number]

    @cached_property
    def digest(self) -> str | None:
        """The SHA-256 of the local files and the rows from Python. None if there are none."""
        digests = [file_digest(path) for path in self.files]
        digests += [shard.digest() for shard in self.shards if hasattr(shard, "digest")]
        if len(digests) > 1:
            return hashlib.sha256("".join(digests).encode()).hexdigest()
        return digests[0] if digests else None


def as_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{where} holds a {type(value).__name__}, not an object.")
    return value

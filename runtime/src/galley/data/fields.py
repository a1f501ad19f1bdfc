"""Looks up the fields of a row, and remembers which of them were used for what."""

import ast
import json
import math
import re
from collections.abc import Collection, Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from galley.data.rows import Row, field_key

MISSING: Any = object()
_key = lru_cache(maxsize=4096)(field_key)  # every row is asked for dozens of names
# NumPy prints no comma between items, and Python would join its neighbouring strings into one.
ITEM_AND_GAP = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[]}\d])(\s+(?=['"[{\d-]))?""", re.DOTALL
)


class ArrowRow(dict[str, Any]):
    """A row of an Arrow table, in whose nested objects a null stands for another row's key."""


class Fields:
    """Finds a row's fields by name, in any case. A dot leads into a nested object or list."""

    def __init__(self, row: Row, ignored: Collection[str] = ()) -> None:
        self._row = row
        self._names = {_key(name): name for name in reversed(list(row))}
        for name in ignored:
            self._names.pop(_key(name), None)
        self._reserved: set[str] = set()
        self.used: dict[str, str] = {}
        """The purpose of each field that was used, under the field's name in the row."""

    def has(self, path: str) -> bool:
        """Returns True if the row has the field, even as a null."""
        return self._raw(path) is not MISSING

    def is_set(self, path: str) -> bool:
        """Returns True if the row has the field, and it is not null."""
        return self.has(path) and self._raw(path) is not None

    def get(self, path: str) -> Any:
        """Returns the field's value, or None where it is missing, null, NaN or blank."""
        value = self._raw(path)
        if value is MISSING or is_blank(value):
            return None
        return _without_nulls(value) if isinstance(self._row, ArrowRow) else value

    def first(self, paths: Iterable[str]) -> str:
        """Returns the first free field of these that holds something, or else an empty name."""
        free = (path for path in paths if path not in self._reserved)
        return next((path for path in free if self.get(path) not in (None, [], {})), "")

    def reserve(self, path: str, purpose: str) -> None:
        """Gives a field one purpose, so that it is not also read by its usual meaning."""
        self.use(path, purpose)
        self._reserved |= {_key(path), _key(path.partition(".")[0])}

    def use(self, path: str, purpose: str) -> Any:
        self.used[self.name(path)] = purpose
        return self.get(path)

    def name(self, path: str) -> str:
        """Returns the field's name as the row spells it."""
        return self._names.get(_key(path), path)

    @property
    def unused(self) -> list[str]:
        used = {_key(part) for name in self.used for part in (name, name.split(".")[0])}
        return [
            name
            for name, value in self._row.items()
            if _key(name) not in used and not is_blank(value) and value not in ([], {})
        ]

    def _raw(self, path: str) -> Any:
        if path and (name := self._names.get(_key(path))):
            return self._row[name]
        first, dot, rest = path.partition(".")
        if not dot:
            return MISSING
        inner = decoded(self._raw(first))
        if isinstance(inner, list):
            inner = {str(index): item for index, item in enumerate(inner)}
        return Fields(inner)._raw(rest) if isinstance(inner, dict) else MISSING


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def is_text(value: Any) -> bool:
    """Returns True for text and for a finite number, which can be written as it stands."""
    return isinstance(value, str) or (
        type(value) in (int, float, Decimal) and abs(value) < math.inf
    )


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def decoded(value: Any) -> Any:
    """Returns the list or object that a cell holds as text, in JSON or as pandas writes it.

    Any other value is returned as it is.
    """
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, _parse_printed):
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return parsed if isinstance(parsed, list | dict) else value
    return value


def _parse_printed(text: str) -> Any:
    return ast.literal_eval(ITEM_AND_GAP.sub(lambda item: item[1] + "," * bool(item[2]), text))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

"""Reads the rows that a program passes as a list of dicts or as a `datasets.Dataset`."""

import datetime
import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from galley.data.fields import ArrowRow
from galley.data.rows import Row
from galley.errors import InputError

# These are what a data file can hold. They reach a reward worker, and print alike on every start.
PLAIN_TYPES = (str, int, float, bool, bytes, type(None), Decimal)
TIME_TYPES = (datetime.date, datetime.time, datetime.timedelta)
ADVICE_BY_TYPE = {
    "str": " A file or a Hub dataset goes in the recipe.",
    "DatasetDict": " Choose a split, as in dataset['train'].",
    "IterableDataset": " A run reads rows in any order, so load it without streaming.",
    "DataFrame": " Pass frame.to_dict('records').",
}


class PythonRows:
    """Holds the table that was passed as the keyword argument `keyword`."""

    def __init__(self, keyword: str, table: Any) -> None:
        self._keyword = keyword
        self._row_type: type[dict[str, Any]] = dict
        self._table: Sequence[Any]
        datasets = sys.modules.get("datasets")  # whoever has a Dataset has imported it
        if datasets and isinstance(table, datasets.Dataset):
            self._table, self._row_type = _with_python_values(table), ArrowRow
        elif isinstance(table, list | tuple):
            self._table = list(table)
            if table and not any(isinstance(row, Mapping) for row in table):
                raise InputError(
                    f"{keyword}= must hold dicts, such as {{'prompt': ..., 'answer': ...}}, and "
                    f"{self.where(0)} is of type {type(table[0]).__name__}."
                )
        else:
            kind = type(table).__name__
            raise InputError(
                f"{keyword}= takes a list of dicts or a datasets.Dataset, not {kind}."
                f"{ADVICE_BY_TYPE.get(kind, '')}"
            )
        if not len(self):
            raise InputError(f"{keyword}= holds no rows.")

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Row:
        row, where = self._table[index], self.where(index)
        if not isinstance(row, Mapping):
            raise InputError(f"{where} is of type {type(row).__name__}, not a dict.")
        return self._row_type(_plain_copy(row, where))

    def where(self, index: int) -> str:
        return f"{self._keyword}[{index}]"

    def digest(self) -> str:
        """Returns the SHA-256 of all the rows. A Dataset's own fingerprint may be random."""
        digest = hashlib.sha256()
        for row in self._table:
            try:
                text = json.dumps(_plain_copy(row, ""), sort_keys=True, default=str)
            except InputError:  # a bad row is named when it is read
                text = "bad"
            digest.update(text.encode())
        return digest.hexdigest()


def _with_python_values(dataset: Any) -> Any:
    """Undoes a format such as `torch` or `pandas`. A transform and a choice of columns stay."""
    settings = dataset.format
    if settings["type"] == "custom":
        return dataset
    return dataset.with_format(None, settings["columns"], settings["output_all_columns"])


def _plain_copy(value: Any, where: str) -> Any:
    """Returns a copy of the value in which arrays and tuples are lists."""
    if type(value) in PLAIN_TYPES or isinstance(value, TIME_TYPES):
        return value
    if isinstance(value, Mapping):
        if others := [key for key in value if not isinstance(key, str)]:
            raise InputError(f"{where} has the key {others[0]!r}, and keys must be strings.")
        return {str(key): _plain_copy(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(item, where) for item in value]
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars
        return _plain_copy(value.tolist(), where)
    raise InputError(
        f"{where} holds a value of type {type(value).__name__}. Convert it to text, numbers, lists "
        "or dicts, or remove the field."
    )

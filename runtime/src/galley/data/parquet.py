"""Parquet files of any size, one row at a time.

pyarrow reaches a row by decoding its row group, which may hold a million. So the file's batches are
copied once, as a stream, into small ones in a temporary file. `datasets` makes the same copy, but
needs memory in proportion to the file for it, and leaves it in its cache for good.
"""

import json
from bisect import bisect_right
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import ipc, parquet, types

from galley.data.fields import ArrowRow
from galley.data.rows import Row
from galley.data.storage import Scratch
from galley.errors import InputError

BATCH_ROWS = 128
READ_BUFFER_BYTES = 2**20


class ParquetRows:
    def __init__(self, path: Path, scratch: Scratch) -> None:
        self._path, self._scratch = path, scratch
        self._starts, self._offsets = [0], [scratch.seek_end()]
        try:
            with parquet.ParquetFile(path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
                for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                    # A stream of its own, so that each batch brings its categories' dictionaries.
                    with ipc.new_stream(scratch.file, batch.schema) as stream:
                        stream.write_batch(batch)
                    self._starts.append(self._starts[-1] + len(batch))
                    self._offsets.append(scratch.file.tell())
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{path} cannot be read as Parquet: {error}") from None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        number = bisect_right(self._starts, index) - 1
        stream = self._scratch.read(self._offsets[number], self._offsets[number + 1])
        batch = ipc.open_stream(stream).read_next_batch()
        try:
            row = batch.slice(index - self._starts[number], 1).to_pylist()[0]
            return ArrowRow({f.name: _parsed(row[f.name], f.type) for f in batch.schema})
        except (ValueError, OverflowError) as error:
            raise InputError(f"{self.where(index)} cannot be read: {error}.") from None

    def where(self, index: int) -> str:
        return f"{self._path}, row {index + 1}"


def _parsed(value: Any, kind: pyarrow.DataType) -> Any:
    """Parses values of Arrow's JSON type, in which `datasets` saves messages of unlike keys."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if types.is_struct(kind):
        return {field.name: _parsed(value[field.name], field.type) for field in kind}
    if types.is_list(kind) or types.is_large_list(kind):
        return [_parsed(item, kind.value_type) for item in value]
    return value

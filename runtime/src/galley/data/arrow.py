"""Reads Parquet files and the Arrow files of `save_to_disk`, of any size, a row at a time.

pyarrow reaches a row of Parquet by decoding its row group, which may hold a million. So its batches
are copied once, as a stream, into small ones in a temporary file. `datasets` makes the same copy,
but takes memory in proportion to the file, and leaves the copy in its cache for good.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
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


def _parquet_batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    with parquet.ParquetFile(path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def _arrow_batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    with pyarrow.OSFile(str(path)) as file:
        for batch in ipc.open_stream(file):
            yield from (batch.slice(n, BATCH_ROWS) for n in range(0, len(batch), BATCH_ROWS))


READERS = {".parquet": ("Parquet", _parquet_batches), ".arrow": ("an Arrow stream", _arrow_batches)}


class ArrowRows:
    def __init__(self, path: Path, files: Sequence[Path], scratch: Scratch, partition: Row) -> None:
        """Reads `files` as one table, which messages call `path`. Each row gains `partition`."""
        self._path, self._scratch, self._partition = path, scratch, partition
        self._starts, self._offsets = [0], [scratch.seek_end()]
        for file in files:
            kind, batches = READERS[file.suffix.lower()]
            try:
                for batch in batches(file):
                    # A stream of its own, so that each batch brings its categories' dictionaries.
                    with ipc.new_stream(scratch.file, batch.schema) as stream:
                        stream.write_batch(batch)
                    self._starts.append(self._starts[-1] + len(batch))
                    self._offsets.append(scratch.file.tell())
            except (pyarrow.ArrowException, OSError) as error:
                raise InputError(f"{file} cannot be read as {kind}: {error}") from None
        pyarrow.default_memory_pool().release_unused()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        return ArrowRow({**self._partition, **self._row(index, parse_json=True)})

    def legacy_row(self, index: int) -> Row:
        """Returns a row as Galley 0.1 read it, for the checksums in its run folders."""
        return self._row(index, parse_json=False)

    def _row(self, index: int, *, parse_json: bool) -> Row:
        number = bisect_right(self._starts, index) - 1
        stream = self._scratch.read(self._offsets[number], self._offsets[number + 1])
        batch = ipc.open_stream(stream).read_next_batch()
        try:
            row = ArrowRow(batch.slice(index - self._starts[number], 1).to_pylist()[0])
            for field in batch.schema if parse_json else ():
                row[field.name] = _parsed(row[field.name], field.type)
        except (ValueError, OverflowError) as error:
            raise InputError(f"{self.where(index)} cannot be read: {error}.") from None
        return row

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

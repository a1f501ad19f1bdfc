"""Parquet files of any size, one row at a time."""

from bisect import bisect_right
from pathlib import Path
from tempfile import TemporaryFile

from pyarrow import ArrowException, ipc, parquet

from galley.data.rows import Row
from galley.errors import InputError

BATCH_ROWS = 128
READ_BUFFER_BYTES = 2**20


class ParquetRows:
    """Reaching one row means decoding its whole row group, which may be a million rows.

    So the file is unpacked once, as a stream, into small batches in a temporary file.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._starts, self._offsets = path, [0], [0]
        self._unpacked = TemporaryFile()  # noqa: SIM115 - it lives as long as the rows
        try:
            source = parquet.ParquetFile(path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False)
            for batch in source.iter_batches(BATCH_ROWS, use_threads=False):
                # A stream of its own, so that each batch brings its categories' dictionaries.
                with ipc.new_stream(self._unpacked, batch.schema) as stream:
                    stream.write_batch(batch)
                self._starts.append(self._starts[-1] + len(batch))
                self._offsets.append(self._unpacked.tell())
        except (ArrowException, OSError) as error:
            raise InputError(f"{path} cannot be read as Parquet: {error}") from None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        number = bisect_right(self._starts, index) - 1
        self._unpacked.seek(self._offsets[number])
        batch = ipc.open_stream(self._unpacked).read_next_batch()
        row: Row = batch.slice(index - self._starts[number], 1).to_pylist()[0]
        return row

    def where(self, index: int) -> str:
        return f"{self._path}, row {index + 1}"

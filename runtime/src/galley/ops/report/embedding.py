"""Packs data for the page as JSON lines, compressed and in base64, which cannot hold markup."""

import json
import math
import zlib
from base64 import b64encode
from collections.abc import Iterable
from typing import Any

# Text shrinks by about this factor. It only guides how the samples' share is divided among steps.
COMPRESSION = 3
# Repetitive text shrinks far more, and the browser must still unpack all of it.
MAX_COMPRESSION = 8


class PackedLines:
    """A compressed stream of JSON lines, which refuses what would take it past `budget` bytes."""

    def __init__(self, budget: float = math.inf) -> None:
        self._budget, self._text_size = budget, 0
        self._compressor, self._packed = zlib.compressobj(level=5), bytearray()

    @property
    def size(self) -> int:
        return len(self._packed)

    def add(self, records: Iterable[Any]) -> bool:
        """Adds all of the records, or none if they do not fit. Returns True if they did."""
        lines = (json.dumps(record, separators=(",", ":"), allow_nan=False) for record in records)
        text = "".join(f"{line}\n" for line in lines).encode()
        if self._text_size + len(text) > self._budget * MAX_COMPRESSION:
            return False
        trial = self._compressor.copy()
        packed = trial.compress(text) + trial.flush(zlib.Z_SYNC_FLUSH)
        if self.size + len(packed) > self._budget:
            return False
        self._compressor = trial
        self._packed += packed
        self._text_size += len(text)
        return True

    def as_base64(self) -> str:
        return b64encode(self._packed + self._compressor.copy().flush()).decode()


def pack(records: Iterable[Any]) -> PackedLines:
    packed = PackedLines()
    packed.add(records)
    return packed

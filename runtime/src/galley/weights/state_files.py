"""Saves and loads a trainer's state, in one format for both backends and every layout.

Each rank writes a safetensors file with its range of every tensor's rows. The tensors are float32.
Each key is `kind/name`, where the kind is the weight or one of Adam's moments.
"""

import hashlib
import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from galley.family import TensorSpec
from galley.files import flush, read_json, write_json

WEIGHT, MOMENTS = "weight", ("exp_avg", "exp_avg_sq")
RECEIPT_SUFFIX = ".receipt"
MAX_MAPPED_BYTES = 2**24


def own_rows(rows: int, rank: int, ranks: int) -> slice:
    size = math.ceil(rows / ranks)
    return slice(min(rank * size, rows), min((rank + 1) * size, rows))


@dataclass(frozen=True)
class Receipt:
    """Marks a rank's file as complete, so that a checkpoint can be finished after the rank dies."""

    digest: str
    seconds: float


def save_state(
    folder: Path, shards: dict[str, Tensor], rank: int, ranks: int, updates: int
) -> None:
    started, path = time.monotonic(), folder / file_of(rank)
    save_file(shards, path, {"updates": str(updates), "ranks": str(ranks)})
    flush(path)  # only the node that wrote a file can flush it
    receipt = Receipt(digest_of(path), time.monotonic() - started)
    write_json(path.with_suffix(RECEIPT_SUFFIX), asdict(receipt))


def take_receipt(file: Path) -> Receipt:
    path = file.with_suffix(RECEIPT_SUFFIX)
    receipt = Receipt(**read_json(path))
    path.unlink()
    return receipt


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class SavedState:
    def __init__(self, folder: Path, tensors: Mapping[str, TensorSpec]) -> None:
        self._folder, self._tensors = folder, tensors
        with safe_open(folder / file_of(0), "pt") as file:
            metadata = file.metadata()
        self.updates, self._writers = int(metadata["updates"]), int(metadata.get("ranks", 1))
        self._open_files: dict[int, Any] = {}
        self._mapped_bytes = 0

    def read(self, kind: str, name: str, rows: slice = slice(None)) -> Tensor:
        total, *rest = self._tensors[name].shape
        wanted = range(total)[rows]
        tensor = torch.empty(len(wanted), *rest)
        for writer in range(self._writers):
            held = own_rows(total, writer, self._writers)
            start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
            if start < stop:
                saved = self._file(writer).get_slice(f"{kind}/{name}")
                part = saved[start - held.start : stop - held.start]
                tensor[start - wanted.start : stop - wanted.start] = part
                self._mapped_bytes += part.nbytes
        return tensor

    def _file(self, writer: int) -> Any:
        """Keeps files open for small reads, and closes them before their mapped pages pile up."""
        if self._mapped_bytes > MAX_MAPPED_BYTES:
            self._open_files, self._mapped_bytes = {}, 0
        if writer not in self._open_files:
            self._open_files[writer] = safe_open(self._folder / file_of(writer), "pt")
        return self._open_files[writer]


def file_of(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"

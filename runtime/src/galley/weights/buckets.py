"""Weights in transit: many tensors in one buffer, under the names that a checkpoint gives them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

ALIGNMENT_BYTES = 256
Named = tuple[str, Tensor]


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    def within(self, buffer: Tensor) -> Tensor:
        size = prod(self.shape) * self.dtype.itemsize
        return buffer[self.offset : self.offset + size].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Manifest:
    """Lists a bucket's tensors. The driver sees this, and never the bytes."""

    entries: tuple[Entry, ...]
    size: int
    checksum: int

    def unpack(self, buffer: Tensor) -> list[Named]:
        if _checksum(buffer) != self.checksum:
            first, last = self.entries[0].name, self.entries[-1].name
            raise RuntimeError(f"The tensors from {first} to {last} were damaged in transit.")
        return [(entry.name, entry.within(buffer)) for entry in self.entries]


@dataclass(frozen=True)
class Bucket:
    """Tells a replica what a bucket holds, and where to find its bytes."""

    manifest: Manifest
    handles: Sequence[bytes]
    """Each worker has a handle on the buffer of its device's rank. A broadcast needs none."""


def in_buckets(
    tensors: Iterable[Named],
    bucket_bytes: int,
    allocating: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Iterator[tuple[Manifest, Tensor]]:
    """Packs the tensors into buffers made under `allocating`. A larger tensor gets its own."""
    pending: list[Named] = []
    size = 0
    for name, tensor in tensors:
        if pending and size + _aligned(tensor) > bucket_bytes:
            yield _pack(pending, size, allocating())
            pending, size = [], 0
        pending.append((name, tensor))
        size += _aligned(tensor)
    if pending:
        yield _pack(pending, size, allocating())


def _pack(
    tensors: Sequence[Named], size: int, allocating: AbstractContextManager[object]
) -> tuple[Manifest, Tensor]:
    with allocating:
        buffer = torch.zeros(size, dtype=torch.uint8, device=tensors[0][1].device)
    entries, offset = [], 0
    for name, tensor in tensors:
        entries.append(Entry(name, tensor.dtype, tuple(tensor.shape), offset))
        entries[-1].within(buffer).copy_(tensor.detach())
        offset += _aligned(tensor)
    return Manifest(tuple(entries), size, _checksum(buffer)), buffer


def _aligned(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % ALIGNMENT_BYTES


def _checksum(buffer: Tensor) -> int:
    """Sums the buffer. That also waits for the device, so the buffer is complete afterwards."""
    return int(buffer.view(torch.int64).sum())

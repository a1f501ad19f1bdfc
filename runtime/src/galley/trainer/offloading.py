"""Moves tensors' memory to the host and back, while every view of it stays valid."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

# torch rounds each pinned allocation up to a power of two, so one large buffer could waste half.
SLAB_BYTES = 2**28


class Offloader:
    """Offloads one set of tensors again and again, through pinned host memory that it keeps."""

    def __init__(self, *, frozen: bool = False) -> None:
        """The values of `frozen` tensors never change, so they are copied to the host only once."""
        self._frozen = frozen
        self._offloaded: list[tuple[UntypedStorage, int]] = []
        self._keeps_values = False
        self._slabs: list[Tensor] = []
        self._copied_sizes: list[int] | None = None

    def offload(self, tensors: Iterable[Tensor], *, keep: bool = True) -> None:
        """Frees the tensors' device memory. Without `keep`, they come back as zeros."""
        if self._offloaded:  # a second offload would lose the saved sizes
            return
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors)
        self._offloaded = [(storage, storage.nbytes()) for storage in storages if storage.nbytes()]
        self._keeps_values, sizes = keep, [size for _, size in self._offloaded]
        if keep and sizes and not (self._frozen and sizes == self._copied_sizes):
            self._reserve(sum(sizes))
            # The device runs these copies before anything that reuses the freed memory.
            for on_device, on_host in self._pieces():
                on_host.copy_(on_device, non_blocking=True)
            self._copied_sizes = sizes
        for storage, _ in self._offloaded:
            storage.resize_(0)

    def onload(self) -> None:
        for storage, size in self._offloaded:
            storage.resize_(size)
            if not self._keeps_values:
                _as_bytes(storage).zero_()
        for on_device, on_host in self._pieces() if self._keeps_values else ():
            on_device.copy_(on_host, non_blocking=True)
        if self._is_on_cpu():  # there the buffer is only a second copy in the same memory
            self.drop_host_copy()
        self._offloaded = []

    def drop_host_copy(self) -> None:
        """Makes the next offload copy the tensors, even frozen ones. They must be onloaded."""
        self._slabs, self._copied_sizes = [], None

    def _is_on_cpu(self) -> bool:
        return any(storage.device.type == "cpu" for storage, _ in self._offloaded)

    def _reserve(self, total: int) -> None:
        if total > sum(map(len, self._slabs)):
            pinned = not self._is_on_cpu()
            self._slabs = [
                torch.empty(min(SLAB_BYTES, total - start), dtype=torch.uint8, pin_memory=pinned)
                for start in range(0, total, SLAB_BYTES)
            ]

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each run of device bytes with its place in the slabs, which they fill in order."""
        offset = 0
        for storage, _ in self._offloaded:
            rest = _as_bytes(storage)
            while len(rest):
                slab, start = divmod(offset, SLAB_BYTES)
                on_host = self._slabs[slab][start : start + len(rest)]
                yield rest[: len(on_host)], on_host
                rest, offset = rest[len(on_host) :], offset + len(on_host)


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

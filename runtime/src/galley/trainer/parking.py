"""Moves tensors' memory off their device and back, while every view of it stays valid."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Parking:
    def __init__(self) -> None:
        self._parked: list[tuple[torch.UntypedStorage, int, torch.UntypedStorage | None]] = []

    def release(self, tensors: Iterable[Tensor], *, keep: bool = True) -> None:
        """Without `keep`, the content is lost, and zeros come back."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if size := storage.nbytes():  # zero if another view has released it
                on_host = torch.UntypedStorage(size).copy_(storage) if keep else None
                self._parked.append((storage, size, on_host))
                storage.resize_(0)

    def restore(self) -> None:
        while self._parked:
            storage, size, on_host = self._parked.pop()
            storage.resize_(size)
            if on_host is None:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
            else:
                storage.copy_(on_host)

"""Copies small tensors between the host and a device, with as few host waits as possible."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Does what `tensor.to(device, dtype)` does, but the host does not wait for the device.

    The device reads a pinned copy, so `tensor` may change at once. torch's allocator reuses that
    copy only after it has been read. A graph would read it again, so none may record this call.
    """
    if device.type == "cpu" or not tensor.is_cpu or tensor.requires_grad:
        return tensor.to(device, dtype)
    pinned = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns detached tensors on the host. It waits for the device once for each dtype."""
    on_host, alike = [tensor.detach() for tensor in tensors], defaultdict(list)
    for index, tensor in enumerate(on_host):
        if not tensor.is_cpu:
            alike[tensor.dtype].append(index)
    for indices in alike.values():
        joined = torch.cat([on_host[index].flatten() for index in indices]).cpu()
        parts = joined.split([on_host[index].numel() for index in indices])
        for index, part in zip(indices, parts, strict=True):
            on_host[index] = part.view(on_host[index].shape)
    return on_host

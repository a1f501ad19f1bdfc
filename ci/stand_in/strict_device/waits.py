"""Host waits: the moments at which the host would stop until the device has caught up."""

import os
import sys
from collections import Counter
from pathlib import Path
from weakref import WeakSet

from torch import Tensor

from strict_device.memory import HOST, Place, is_pinned, storage_of
from strict_device.state import Refused, require, thread

counts: Counter[str] = Counter()
"""This process's waits, by their cause and the line that made them."""
_arriving: WeakSet = WeakSet()


def wait(cause: str) -> None:
    site = f"{cause} at {_caller()}"
    if thread.graph is not None:
        raise Refused(f"The host may not wait while a graph records: {site}.")
    counts[site] += 1
    _arriving.clear()
    if log := os.environ.get("STAND_IN_WAITS"):  # line by line, since ranks end by SIGKILL
        with Path(log).open("a") as file:
            file.write(site + "\n")


def transfer(source: Tensor, origin: Place, target: Tensor, end: Place, non_blocking: bool) -> None:
    """Accounts for a copy of `source`, which is at `origin`, into `target`, which is at `end`."""
    if origin is None or end is None or (origin == HOST) == (end == HOST) or not source.numel():
        return
    is_upload = origin == HOST
    if not non_blocking or not (is_upload or is_pinned(target)):
        wait("upload" if is_upload else "download")
    elif is_upload:
        require(thread.graph is None or is_pinned(source), "a graph copies pinned memory only")
    else:
        _arriving.add(storage_of(target))


def require_arrived(tensor: Tensor, user: str) -> None:
    if _arriving and storage_of(tensor) in _arriving:
        raise Refused(f"{user} reads a non-blocking copy that the host has not waited for.")


def _caller() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "contextlib",
        "strict_device",
        "torch",
        "torch_npu",
        "typing_extensions",
    ):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"

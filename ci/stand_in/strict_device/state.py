"""What the parts of the stand-in know about the process and about the present thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


class Refused(RuntimeError):
    """The hardware would raise an error here, or compute something wrong."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Refused(f"The device would refuse this: {rule}.")


@dataclass
class Process:
    device_type: str = ""
    """This is "cuda" or "npu", once a vendor's runtime has loaded."""
    aliases: set[str] = field(default_factory=set)
    """These device types mean the same device, as "cuda" does under MindSpeed."""
    visible_devices: Callable[[], int] = int
    current_device: int = 0
    expandable_segments: bool = False
    rules: list[Callable[..., None]] = field(default_factory=list)
    """The vendor's own checks, each called with a device operator's name, arguments and result."""


class Thread(threading.local):
    target: torch.device | None = None
    """This is where the call under way was asked to put its new tensors."""
    made_unplaced: bool = False
    """This is true once an operator has made a tensor whose place it could not tell."""
    graph: Any = None
    """This is the graph that is being recorded."""
    is_in_kernel: bool = False
    """This is true while several operators stand for one kernel."""


process, thread = Process(), Thread()


@contextmanager
def unchecked() -> Iterator[None]:
    """Turns the stand-in off, so that every tensor is the CPU tensor that it really is."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield

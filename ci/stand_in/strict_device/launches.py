"""Counts what the host asks of the device: operators, fused kernels, graphs and collectives."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from strict_device.state import thread

counts: Counter[str] = Counter()
"""This process's launches, by name. A graph's replay is one."""
replayed: Counter[str] = Counter()
"""The launches that those replays held."""


def launch(name: str) -> None:
    if not thread.is_in_kernel:
        (counts if thread.graph is None else thread.graph.launches)[name] += 1


@contextmanager
def one_launch(name: str) -> Iterator[None]:
    """Counts all the operators inside as the one kernel that they stand for."""
    launch(name)
    before, thread.is_in_kernel = thread.is_in_kernel, True
    try:
        yield
    finally:
        thread.is_in_kernel = before

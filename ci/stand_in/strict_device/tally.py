"""Reads all the stand-in's counters of one process at once."""

from collections import Counter
from typing import NamedTuple

from strict_device import collectives, launches, waits


class Tally(NamedTuple):
    waits: Counter[str]
    launches: Counter[str]
    replayed: Counter[str]
    collective_calls: Counter[str]
    collective_bytes: Counter[str]


def take_tally(worker: object = None) -> Tally:
    """Returns the counts since the last call. It can be sent to a worker as a task."""
    live = (waits.counts, launches.counts, launches.replayed, collectives.calls, collectives.sizes)
    tally = Tally(*(counter.copy() for counter in live))
    for counter in live:
        counter.clear()
    return tally

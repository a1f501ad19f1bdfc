"""Records when a trainer or a sampler was doing what, for the run's timeline."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

MAX_SPANS = 100_000
"""Outside a run nothing takes the spans, so the oldest ones are dropped."""


class Span(NamedTuple):
    """An activity from one reading of `time.perf_counter` to another."""

    activity: str
    start: float
    end: float


class Activities:
    """An activity lasts while any call of it is open. Calls may come from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_calls: Counter[str] = Counter()
        self._since: dict[str, float] = {}
        self._spans: deque[Span] = deque(maxlen=MAX_SPANS)

    def count(self, activity: str, change: int, now: float) -> None:
        """Notes that a call has begun (+1) or ended (-1)."""
        with self._lock:
            self._since.setdefault(activity, now)
            self._open_calls[activity] += change
            if not self._open_calls[activity]:
                self._spans.append(Span(activity, self._since.pop(activity), now))

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        self.count(activity, +1, time.perf_counter())
        try:
            yield
        finally:
            self.count(activity, -1, time.perf_counter())

    def take(self) -> list[Span]:
        """Returns the spans since the last call. One that is under way is divided here."""
        with self._lock:
            now = time.perf_counter()
            spans = [*self._spans, *(Span(name, since, now) for name, since in self._since.items())]
            self._spans.clear()
            self._since = dict.fromkeys(self._since, now)
        return spans

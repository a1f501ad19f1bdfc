"""Measures the time that an episode spends in the user's code."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class Clock:
    """Counts down while more blocks are `running` than are `paused`. Blocks may overlap."""

    def __init__(self, seconds: float) -> None:
        self._seconds_left, self._since, self._running = seconds, 0.0, 0

    @property
    def seconds_left(self) -> float:
        return self._seconds_left - (time.monotonic() - self._since if self._running > 0 else 0)

    def running(self) -> AbstractContextManager[None]:
        return self._changed_by(1)

    def paused(self) -> AbstractContextManager[None]:
        return self._changed_by(-1)

    @contextmanager
    def _changed_by(self, change: int) -> Iterator[None]:
        self._change(change)
        try:
            yield
        finally:
            self._change(-change)

    def _change(self, change: int) -> None:
        self._seconds_left, self._since = self.seconds_left, time.monotonic()
        self._running += change

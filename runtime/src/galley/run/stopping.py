"""Decides when a run stops at the end of a step: on a signal, or near its time limit."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from galley.errors import RunError

logger = logging.getLogger(__name__)

# The next step may be slower than any so far.
MARGIN = 1.5


class Stopping:
    def __init__(self, max_minutes: float | None) -> None:
        self._deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        self._longest_step = self._longest_save = 0.0
        self._signal: int | None = None

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Defers SIGINT and SIGTERM within the block, so that the run can save first."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def timing_a_step(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._longest_step = max(self._longest_step, time.monotonic() - started)

    def note_save(self, seconds: float) -> None:
        self._longest_save = max(self._longest_save, seconds)

    @property
    def is_due(self) -> bool:
        needed = MARGIN * (self._longest_step + (self._longest_save or self._longest_step))
        is_late = self._deadline is not None and time.monotonic() + needed > self._deadline
        return self._signal is not None or is_late

    @property
    def was_signalled(self) -> bool:
        return self._signal is not None

    def ending(self, step: int) -> BaseException:
        state = f"and saved after step {step}" if step else "before the first step"
        if self._signal == signal.SIGINT:
            logger.warning("Stopped on Ctrl-C, %s.", state)
            return KeyboardInterrupt()
        cause = "on SIGTERM" if self._signal else "for run.max_minutes"
        return RunError(f"Stopped {cause}, {state}. The same command goes on from there.")

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal = number
            # This bypasses the display, whose own write the signal may have interrupted.
            os.write(2, b"\nSaving at the end of this step. Another Ctrl-C stops at once.\n")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

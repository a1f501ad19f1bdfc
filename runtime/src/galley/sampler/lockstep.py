"""Keeps a replica in step with episodes of several turns, so that its batches repeat."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

STEPS_PER_CALL = 4
"""In lockstep, a call of the engine lasts a number of decode steps, since seconds would vary."""


class Lockstep:
    """Holds a replica's next call until each episode that got a reply has asked again, or ended.

    It gives up for the rest of a rollout once the replica has stalled for as long as it may.
    If a slow tool was the cause, the next rollout does not wait at all, since it would only stall.
    """

    def __init__(self, changed: asyncio.Event) -> None:
        """`changed` is set whenever something happens at the replica."""
        self._changed, self._stall_seconds_left = changed, 0.0
        self._open_requests: dict[Hashable, int] = {}
        self._episode_of: dict[int, Hashable] = {}
        self._between_turns: dict[Hashable, float] = {}  # since when
        self._longest_gap = 0.0

    @property
    def is_on(self) -> bool:
        return bool(self._open_requests) and self._stall_seconds_left > 0

    @contextmanager
    def expecting(self, episode: Hashable, stall_seconds: float) -> Iterator[None]:
        """Expects a request from this episode whenever it has none, until the block ends."""
        if not self._open_requests:  # a rollout begins
            was_in_vain = self._stall_seconds_left <= 0 and self._longest_gap > stall_seconds
            self._stall_seconds_left, self._longest_gap = 0 if was_in_vain else stall_seconds, 0.0
        self._open_requests[episode] = 0
        self._between_turns[episode] = _waited_seconds()
        try:
            yield
        finally:
            del self._open_requests[episode]
            self._end_gap(episode)
            self._changed.set()

    def open_request(self, request_id: int, episode: Hashable) -> None:
        if episode in self._open_requests:
            self._episode_of[request_id] = episode
            self._open_requests[episode] += 1
            self._end_gap(episode)

    def close_request(self, request_id: int) -> None:
        if (episode := self._episode_of.pop(request_id, None)) in self._open_requests:
            self._open_requests[episode] -= 1
            if not self._open_requests[episode]:
                self._between_turns[episode] = _waited_seconds()

    async def wait(self, is_stalled: Callable[[], bool]) -> None:
        """Waits for the episodes. `is_stalled` says whether the replica idles with work to do."""
        while self.is_on and self._between_turns:
            limit = self._stall_seconds_left if is_stalled() else None
            started = _waited_seconds()
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(limit):
                    await self._changed.wait()
            self._stall_seconds_left -= 0 if limit is None else _waited_seconds() - started

    def _end_gap(self, episode: Hashable) -> None:
        if (since := self._between_turns.pop(episode, None)) is not None:
            self._longest_gap = max(self._longest_gap, _waited_seconds() - since)


def _waited_seconds() -> float:
    """Reads a clock that stops for this thread's own work, such as rendering the next turns."""
    return time.monotonic() - time.thread_time()

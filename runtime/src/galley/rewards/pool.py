"""Worker processes that score answers under a time limit."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from multiprocessing import Pipe
from queue import Empty, SimpleQueue

from galley.errors import InputError
from galley.recipe.reward import Reward
from galley.rewards.worker import Item, Score

MOST_DEFAULT_WORKERS = 8
# Lets an async call be cancelled at its limit, before its whole process is killed.
GRACE_SECONDS = 1.0
# Answers that come within this time go to a worker together, where async calls then overlap.
GATHER_SECONDS = 0.1
Inbox = SimpleQueue[Item | None]


def _batches(inbox: Inbox) -> Iterator[list[Item]]:
    """Until None comes."""
    while (first := inbox.get()) is not None:
        batch, deadline = [first], time.monotonic() + GATHER_SECONDS
        with suppress(Empty):
            while (item := inbox.get(timeout=max(deadline - time.monotonic(), 0))) is not None:
                batch.append(item)
            inbox.put(None)
        yield batch


class _Worker:
    def __init__(self, settings: Reward) -> None:
        self._settings, self._closed = settings, False
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        program = f"from galley.rewards.worker import serve; serve({theirs.fileno()})"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is the driver's to handle
        )
        theirs.close()
        self._connection.send(self._settings)

    def wait_until_ready(self) -> None:
        try:
            problem = self._connection.recv()
        except (EOFError, OSError):
            problem = f"The reward {self._settings.function} ended its process while loading."
        if problem:
            raise InputError(problem)

    def drain(self, inbox: Inbox) -> dict[int, Score]:
        return {i: score for batch in _batches(inbox) for i, score in self._score(batch).items()}

    def _score(self, items: Sequence[Item]) -> dict[int, Score]:
        scores: dict[int, Score] = {}
        while (left := [item for item in items if item[0] not in scores]) and not self._closed:
            if (lost := self._attempt(left, scores)) is not None and not self._closed:
                scores |= lost
                self._kill()
                self._start()
                self.wait_until_ready()
        return scores

    def _attempt(self, items: Sequence[Item], scores: dict[int, Score]) -> dict[int, Score] | None:
        """Returns the calls that were under way, if the process stalled or died."""
        limit = self._settings.timeout_seconds * len(self._settings.terms) + GRACE_SECONDS
        running: set[int] = set()
        waiting, died = {index for index, _, _ in items}, False
        try:
            self._connection.send(items)
            while waiting and self._connection.poll(limit):
                index, score = self._connection.recv()
                running ^= {index}
                if score is not None:
                    scores[index] = score
                    waiting.remove(index)
        except (EOFError, OSError):
            died = True
        if not waiting:
            return None
        cause = f"{self._settings.function} {'ended its process' if died else 'ran out of time'}"
        failure = Score(self._settings.failure_score, failure=cause, timed_out=not died)
        return dict.fromkeys(running or [min(waiting)], failure)

    def _kill(self) -> None:
        """With whatever the reward has started: the worker leads a process group of its own."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        self._closed = True
        self._kill()


class RewardPool:
    def __init__(self, settings: Reward) -> None:
        count = settings.workers or min(MOST_DEFAULT_WORKERS, max(1, (os.cpu_count() or 1) // 2))
        self._workers = [_Worker(settings) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count)
        try:
            for worker in self._workers:
                worker.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def score(self, items: Iterable[Item]) -> dict[int, Score]:
        """Works on the first items while the later ones are still being made."""
        inboxes: list[Inbox] = [SimpleQueue() for _ in self._workers]
        try:
            results = self._threads.map(_Worker.drain, self._workers, inboxes)
            for item, inbox in zip(items, cycle(inboxes)):
                inbox.put(item)
        finally:
            for inbox in inboxes:
                inbox.put(None)
        return {index: score for result in results for index, score in result.items()}

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()

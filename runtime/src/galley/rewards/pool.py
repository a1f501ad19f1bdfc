"""Runs reward calls in pebble's worker processes, each call under a time limit."""

import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing import resource_tracker

from pebble import ProcessExpired, ProcessPool

from galley.errors import InputError
from galley.processes import refuse_in_reward_worker
from galley.recipe.reward import Reward
from galley.rewards import worker
from galley.rewards.loading import Call
from galley.rewards.results import TIMED_OUT, RewardResult
from galley.rewards.worker import Outcome, Retry

FEWEST_DEFAULT_WORKERS, MOST_DEFAULT_WORKERS = 2, 8
CONCURRENT_CALLS = 32
# Lets an async call be cancelled at its limit, before its whole process is killed.
GRACE_SECONDS = 2 * worker.START_SECONDS
# Async calls that come within this time go to a worker together, where they overlap.
GATHER_SECONDS = 0.1
# These cannot stall, and take less time than the trip to a worker, so they too go together.
INSTANT_REWARDS = ("exact_match", "hashed", "multiple_choice")
CRASHED = RewardResult(failure="ended its process")


@dataclass(eq=False)
class _Request:
    call: Call
    future: Future[list[RewardResult]] = field(default_factory=Future)
    batch_key: str | None = None
    """Calls with the same key may go to a worker together. Without one, a call goes alone."""


class RewardPool:
    """Gives each waiting call to the first worker that is free.

    Each worker is a pebble pool of one, since a larger pool fails all its calls when an idle
    process is killed.
    """

    def __init__(self, settings: Reward) -> None:
        refuse_in_reward_worker()
        self._terms, self._timeout = settings.terms, settings.timeout_seconds
        self._is_closed = False
        self._waiting: deque[_Request] = deque()
        self._changed = threading.Condition()
        half = max(FEWEST_DEFAULT_WORKERS, (os.cpu_count() or 1) // 2)
        count = settings.workers or min(MOST_DEFAULT_WORKERS, half)
        with worker.safe_path():
            resource_tracker.ensure_running()  # multiprocessing's own helper process
        self._workers = [self._new_worker() for _ in range(count)]
        try:
            loading = [each.schedule(worker.describe) for each in self._workers]
            self.loaded = loading[0].result()
        except BaseException as error:
            self.close()
            if isinstance(error, BrokenExecutor):
                raise InputError(
                    f"The reward {settings.function} ended its process while loading."
                ) from None
            raise
        for slot in range(count):
            threading.Thread(target=self._serve, args=[slot], daemon=True).start()

    def submit(self, call: Call) -> Future[list[RewardResult]]:
        """Returns a future of one result for each of the call's responses."""
        request = _Request(call)
        if call.term in self.loaded.async_terms:
            request.batch_key = "async"
        elif self._terms[call.term].function in INSTANT_REWARDS:
            request.batch_key = "instant"
        with self._changed:
            self._waiting.append(request)
            self._changed.notify()
        return request.future

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for each in self._workers:
            each.stop()
        for each in self._workers:
            each.join()

    def _new_worker(self) -> ProcessPool:
        terms = [(term.function, term.arguments) for term in self._terms]
        context = worker.WorkerContext()
        return ProcessPool(1, initializer=worker.initialize, initargs=[terms], context=context)

    def _serve(self, slot: int) -> None:
        while requests := self._take():
            try:
                outcomes = self._run(slot, [request.call for request in requests])
            except Exception as error:  # or the driver would wait for ever
                for request in requests:
                    request.future.set_exception(error)
                continue
            for request, outcome in zip(requests, outcomes, strict=True):
                if isinstance(outcome, Retry):
                    if outcome is Retry.ALONE:
                        request.batch_key = None
                    with self._changed:
                        self._waiting.append(request)
                        self._changed.notify()
                elif isinstance(outcome, InputError):
                    request.future.set_exception(outcome)
                else:
                    request.future.set_result(outcome)

    def _take(self) -> list[_Request]:
        """Waits for a call, and adds those that can go with it. Returns none once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return []
            first = self._waiting.popleft()
        if first.batch_key is None:
            return [first]
        if first.batch_key == "async":
            time.sleep(GATHER_SECONDS)
        with self._changed:
            alike = (each for each in self._waiting if each.batch_key == first.batch_key)
            others = list(islice(alike, CONCURRENT_CALLS - 1))
            for request in others:
                self._waiting.remove(request)
        return [first, *others]

    def _note_async(self, term: int) -> None:
        """Lets the later calls of a plain function overlap, once it has returned an awaitable."""
        with self._changed:
            self.loaded.async_terms.add(term)
            for request in self._waiting:
                if request.call.term == term:
                    request.batch_key = "async"

    def _run(self, slot: int, calls: Sequence[Call], *, is_retry: bool = False) -> list[Outcome]:
        timeout, term = self._timeout, calls[0].term
        limit = timeout + GRACE_SECONDS * (len(calls) > 1)
        try:
            future = self._workers[slot].schedule(worker.run_calls, [calls, timeout], timeout=limit)
            outcomes, is_async = future.result()
        except TimeoutError:
            lost = TIMED_OUT
        except ProcessExpired:
            lost = CRASHED
        except RuntimeError:  # pebble's word for a process that died before it began the call
            with self._changed:
                if self._is_closed:
                    raise
                self._workers[slot].stop()
                self._workers[slot].join()
                self._workers[slot] = self._new_worker()
            if not is_retry:
                return self._run(slot, calls, is_retry=True)
            lost = CRASHED
        else:
            if is_async and term not in self.loaded.async_terms:
                self._note_async(term)
            return outcomes
        # Only on its own does a call show whether it was the one that blocked or crashed.
        return [Retry.ALONE] * len(calls) if len(calls) > 1 else [[lost] * len(calls[0].responses)]

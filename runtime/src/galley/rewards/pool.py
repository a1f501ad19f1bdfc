"""Runs reward calls in pebble's worker processes, each call under a time limit."""

import math
import os
import threading
import time
from collections import deque
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing import resource_tracker

from pebble import ProcessExpired, ProcessPool

from galley.errors import InputError
from galley.processes import refuse_in_user_process
from galley.recipe.reward import Reward
from galley.rewards import worker
from galley.rewards.loading import Call
from galley.rewards.results import TIMED_OUT, RewardResult
from galley.rewards.worker import Outcome
from galley.user_process import safe_path

MIN_DEFAULT_WORKERS, MAX_DEFAULT_WORKERS = 2, 8
CONCURRENT_CALLS = 32
# An async call that has not ended this long after it was cancelled is killed with its process.
GRACE_SECONDS = 1.0
# An event loop that was blocked for this share of the limit may have made a sound call late.
BLOCKED_SHARE = 0.1
# These cannot stall, and take less time than the trip to a worker, so they go together.
INSTANT_REWARDS = ("exact_match", "hashed", "multiple_choice")
CRASHED = RewardResult(failure="ended its process")


@dataclass(eq=False)
class _Request:
    call: Call
    future: Future[list[RewardResult]] = field(default_factory=Future)
    goes_alone: bool = False
    """True if its worker was lost while it ran other calls too. Alone, it shows its own fault."""
    deadline: float = math.inf
    blocked_seconds: float = 0.0
    """How long its event loop was blocked while other calls shared it."""


class RewardPool:
    """Gives each waiting call to the first worker that is free.

    Each worker is a pebble pool of one, since a larger pool fails all its calls when an idle
    process is killed.
    """

    def __init__(self, settings: Reward, pickled: bytes | None = None) -> None:
        """Starts the workers. `pickled` holds the functions that a program passed as `reward=`."""
        refuse_in_user_process()
        self._pickled = pickled
        self._terms, self._timeout = settings.terms, settings.timeout_seconds
        self._is_closed = False
        self._waiting: deque[_Request] = deque()
        self._async_terms: set[int] = set()
        self._changed = threading.Condition()
        half = max(MIN_DEFAULT_WORKERS, (os.cpu_count() or 1) // 2)
        count = settings.workers or min(MAX_DEFAULT_WORKERS, half)
        with safe_path():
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
        request.future.set_running_or_notify_cancel()  # a call cannot be taken back
        self._queue(request)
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
        arguments, context = [terms, self._pickled], worker.WorkerContext()
        return ProcessPool(1, initializer=worker.initialize, initargs=arguments, context=context)

    def _replace_worker(self, slot: int) -> None:
        with self._changed:
            if not self._is_closed:
                self._workers[slot].stop()
                self._workers[slot].join()
                self._workers[slot] = self._new_worker()

    def _queue(self, request: _Request) -> None:
        with self._changed:
            self._waiting.append(request)
            self._changed.notify()

    def _serve(self, slot: int) -> None:
        running: list[_Request] = []
        while (new := self._take(running)) is not None:
            try:
                running = self._advance(slot, running, new)
            except Exception as error:  # or the driver would wait for ever
                for request in (each for each in running + new if not each.future.done()):
                    request.future.set_exception(error)
                running = []

    def _take(self, running: list[_Request]) -> list[_Request] | None:
        """Returns the calls to begin beside a worker's running ones, or None once closed."""
        with self._changed:
            self._changed.wait_for(lambda: running or self._waiting or self._is_closed)
            if self._is_closed:
                return None
            taken = [] if running else [self._waiting.popleft()]
            first = (running or taken)[0]
            if running:  # one at a time, since it may block as it begins
                terms, room = self._async_terms, int(len(running) < CONCURRENT_CALLS)
            else:
                is_instant = self._terms[first.call.term].function in INSTANT_REWARDS
                terms, room = {first.call.term}, is_instant * (CONCURRENT_CALLS - 1)
            alike = (r for r in self._waiting if r.call.term in terms and not r.goes_alone)
            for request in list(islice(alike, 0 if first.goes_alone else room)):
                self._waiting.remove(request)
                taken.append(request)
            return taken

    def _advance(self, slot: int, running: list[_Request], new: list[_Request]) -> list[_Request]:
        """Visits a worker once, settles the calls that have ended, and returns the others."""
        requests, started = running + new, time.monotonic()
        arguments = [{id(request): request.call for request in new}, self._timeout]
        try:
            visit = self._workers[slot].schedule(worker.advance, arguments, timeout=self._timeout)
            outcomes = visit.result()
        except (TimeoutError, ProcessExpired) as error:
            lost = TIMED_OUT if isinstance(error, TimeoutError) else CRASHED
            self._lose(requests, lost, is_at_fault=len(requests) == 1)
            return []
        except RuntimeError:  # pebble's word for a process that died before it began the call
            self._replace_worker(slot)
            self._lose(requests, CRASHED, is_at_fault=requests[0].goes_alone)
            return []

        now, unsettled = time.monotonic(), []
        for request in requests:
            request.deadline = min(request.deadline, now + self._timeout + GRACE_SECONDS)
            if len(requests) > 1:
                request.blocked_seconds += max(0, now - started - 2 * worker.POLL_SECONDS)
            if id(request) in outcomes:
                self._settle(request, outcomes[id(request)])
            else:
                self._async_terms.add(request.call.term)
                unsettled.append(request)
        if unsettled and unsettled[0].deadline < now:
            self._replace_worker(slot)
            self._lose(unsettled, TIMED_OUT, is_at_fault=not unsettled[0].blocked_seconds)
            return []
        return unsettled

    def _settle(self, request: _Request, outcome: Outcome) -> None:
        if isinstance(outcome, InputError):
            request.future.set_exception(outcome)
        elif outcome[0].timed_out and request.blocked_seconds > BLOCKED_SHARE * self._timeout:
            self._lose([request], TIMED_OUT, is_at_fault=False)
        else:
            request.future.set_result(outcome)

    def _lose(self, requests: list[_Request], lost: RewardResult, *, is_at_fault: bool) -> None:
        """Fails the first call if it is known to be at fault, and has the others called again."""
        if is_at_fault:
            requests[0].future.set_result([lost] * len(requests[0].call.responses))
        for request in requests[is_at_fault:]:
            self._queue(_Request(request.call, request.future, goes_alone=True))

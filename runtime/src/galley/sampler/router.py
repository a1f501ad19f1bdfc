"""Sends each request to a replica, and keeps the replicas' engines running."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Coroutine, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from galley.cluster.group import RemoteObject
from galley.sampler.engine import Changes, Engine, Output, Request

CALLS_IN_FLIGHT = 2
"""One call runs while the next is queued behind it, so that a device never waits for the driver."""
SECONDS_PER_CALL = 0.05
STEPS_PER_CALL = 4
"""While a replica waits for its callers, a call lasts a number of steps, since seconds vary."""


@dataclass
class Replica:
    """Holds what the driver knows about one engine."""

    number: int
    open_requests: int = 0
    unsent: dict[int, Request] = field(default_factory=dict)
    sent: dict[int, int] = field(default_factory=dict)
    """It maps each request in the engine to the policy version that it was sent under."""
    cancelled: list[int] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    callers: set["Caller"] = field(default_factory=set)
    absent: set["Caller"] = field(default_factory=set)
    """These callers have no request here, because they are busy with their tools."""
    stall_seconds: float = 0.0
    """The replica may still stand idle for this long, while it waits for absent callers."""

    @property
    def has_work(self) -> bool:
        return bool(self.unsent or self.sent or self.cancelled)


@dataclass(eq=False)
class Caller:
    """Stands for an episode, which may send a further request after each reply."""

    replica: Replica
    requests: set[int] = field(default_factory=set)

    def note(self, request_id: int, *, is_open: bool) -> None:
        (self.requests.add if is_open else self.requests.discard)(request_id)
        is_absent = not self.requests and self in self.replica.callers
        (self.replica.absent.add if is_absent else self.replica.absent.discard)(self)


@dataclass
class GroupRoute:
    """Ties the requests of one group to a replica, which may keep their prefixes."""

    id: int
    replica: Replica
    open_requests: int = 0


class Router:
    """Connects coroutines to engines. All its methods must be called on one event loop."""

    def __init__(self, engines: RemoteObject[Any]) -> None:
        self._engines, self.ids = engines, itertools.count()
        self._replicas = [Replica(number) for number in range(engines.workers.size)]
        self._groups: dict[Hashable, GroupRoute] = {}
        self._arrivals: list[tuple[Request, Replica]] = []
        self._replies: dict[int, asyncio.Future[tuple[Output, int]]] = {}
        self._callers: dict[int, Caller] = {}
        self._version: int | None = None  # None while the engines are paused

    def pumps(self) -> list[Coroutine[Any, Any, None]]:
        """Returns the coroutines that call the engines. They run until they are cancelled."""
        return [self._pump(replica) for replica in self._replicas]

    @contextmanager
    def route(self, key: Hashable) -> Iterator[GroupRoute]:
        """Counts an open request on its group's replica. A new group gets the least busy one.

        A group without open requests keeps its replica until the next pause, for a later turn.
        """
        if key not in self._groups:
            least_busy = min(self._replicas, key=lambda replica: replica.open_requests)
            self._groups[key] = GroupRoute(next(self.ids), least_busy)
        group = self._groups[key]
        group.open_requests += 1
        group.replica.open_requests += 1
        try:
            yield group
        finally:
            group.open_requests -= 1
            group.replica.open_requests -= 1

    @contextmanager
    def caller(self, key: Hashable, stall_seconds: float) -> Iterator[Caller]:
        with self.route(key) as group:
            caller = Caller(replica := group.replica)
            if not replica.callers:
                replica.stall_seconds = stall_seconds
            replica.callers.add(caller)
            replica.absent.add(caller)
            try:
                yield caller
            finally:
                replica.callers.discard(caller)
                replica.absent.discard(caller)
                replica.changed.set()

    async def send(
        self, request: Request, replica: Replica, caller: Caller | None = None
    ) -> tuple[Output, int]:
        """Waits until a request finishes or is preempted. Returns its output and policy version."""
        loop = asyncio.get_running_loop()
        # A pump may wake between two coroutines that were started together. It must see all their
        # requests or none, or the batches, and so the rounding, would depend on timing.
        if not self._arrivals:
            loop.call_soon(self._queue_arrivals)
        self._arrivals.append((request, replica))
        self._replies[request.id] = loop.create_future()
        if caller:
            self._callers[request.id] = caller
        try:
            return await self._replies[request.id]
        finally:
            self._note(request.id, is_open=False)
            self._callers.pop(request.id, None)
            del self._replies[request.id]
            replica.unsent.pop(request.id, None)
            if replica.sent.pop(request.id, None) is not None:
                replica.cancelled.append(request.id)
                replica.changed.set()

    async def pause(self) -> None:
        """Preempts the requests that are in the engines, and sends no more until `resume`."""
        if self._version is None:
            return
        self._version = None
        self._groups = {key: group for key, group in self._groups.items() if group.open_requests}
        try:
            preempted = await asyncio.wrap_future(self._engines.submit(Engine.preempt))
        except Exception as error:
            self._fail(error)
            raise
        for replica, outputs in zip(self._replicas, preempted, strict=True):
            self._deliver(replica, outputs)

    async def resume(self, version: int) -> None:
        """Lets requests reach the engines, which now hold the weights of `version`."""
        self._version = version
        for replica in self._replicas:
            replica.changed.set()

    def _queue_arrivals(self) -> None:
        for request, replica in self._arrivals:
            if request.id in self._replies:
                replica.unsent[request.id] = request
                self._note(request.id, is_open=True)
                replica.changed.set()
        self._arrivals = []

    def _note(self, request_id: int, *, is_open: bool) -> None:
        if caller := self._callers.get(request_id):
            caller.note(request_id, is_open=is_open)

    async def _pump(self, replica: Replica) -> None:
        """Keeps an engine called. The tools of one call's replies run during the next call."""
        calls: deque[asyncio.Future[list[list[Output]]]] = deque()
        while True:
            await _wait_for_callers(replica, calls)
            try:
                while (
                    self._version is not None and replica.has_work and len(calls) < CALLS_IN_FLIGHT
                ):
                    calls.append(self._call(replica, self._version))
                if calls:
                    self._deliver(replica, *await calls.popleft())
                    continue
            except Exception as error:
                self._fail(error)
                await asyncio.gather(*calls, return_exceptions=True)
                calls.clear()
                await asyncio.sleep(0)  # the failed requests leave before the next call is made
                continue
            replica.changed.clear()
            await replica.changed.wait()

    def _call(self, replica: Replica, version: int) -> asyncio.Future[list[list[Output]]]:
        changes = Changes(list(replica.unsent.values()), replica.cancelled, SECONDS_PER_CALL)
        if replica.callers and replica.stall_seconds > 0:  # nothing may depend on timing
            new = sorted(changes.new, key=lambda request: (request.group, request.seed))
            changes = Changes(new, changes.cancelled, math.inf, STEPS_PER_CALL)
        replica.sent |= dict.fromkeys(replica.unsent, version)
        replica.unsent, replica.cancelled = {}, []
        call = asyncio.wrap_future(
            self._engines.scatter(Engine.generate, {replica.number: changes})
        )
        call.add_done_callback(lambda _: replica.changed.set())
        return call

    def _deliver(self, replica: Replica, outputs: list[Output]) -> None:
        for output in outputs:
            version = replica.sent.pop(output.request_id, None)
            if version is not None and not (reply := self._replies[output.request_id]).done():
                reply.set_result((output, version))
                self._note(output.request_id, is_open=False)

    def _fail(self, error: Exception) -> None:
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(error)


async def _wait_for_callers(replica: Replica, calls: Iterable[asyncio.Future[Any]]) -> None:
    """Waits until no caller is absent, or until the replica has stalled for as long as it may."""
    while replica.absent and replica.stall_seconds > 0:
        is_stalled = replica.has_work and all(call.done() for call in calls)
        started = _idle_seconds()
        replica.changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(replica.stall_seconds if is_stalled else None):
                await replica.changed.wait()
        replica.stall_seconds -= is_stalled * (_idle_seconds() - started)


def _idle_seconds() -> float:
    """Reads a clock that stops while this thread works, as it does to render the callers' turns."""
    return time.monotonic() - time.thread_time()

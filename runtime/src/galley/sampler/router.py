"""Sends each request to a replica, and keeps the replicas' engines running."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Coroutine, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from galley.activities import Activities
from galley.cluster.group import RemoteObject
from galley.sampler.engine import Changes, Engine, Output, Request
from galley.sampler.lockstep import STEPS_PER_CALL, Lockstep

CALLS_IN_FLIGHT = 2
"""One call runs while the next is queued behind it, so that a device never waits for the driver."""
SECONDS_PER_CALL, MAX_CALL_STRETCH = 0.05, 20
"""A call lasts from these seconds to so many times as long. Longer calls save the driver time."""
QUEUED_CALL_SHARE = 0.01
"""While requests queue, a call lasts at least this share of the time between the last pauses."""

Reply = tuple[Output, NDArray[np.int64]]
"""An engine's output, with the policy version of each of its tokens."""


@dataclass(frozen=True)
class Versions:
    """Says which weights draw the tokens of a request that is in an engine."""

    present: int | None
    """It is None while the request stays in a paused engine."""
    earlier: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """Each token that was drawn before the last pause has its version."""

    def of(self, output: Output) -> NDArray[np.int64]:
        assert self.present is not None
        versions = np.full(len(output.tokens), self.present)
        versions[: len(self.earlier)] = self.earlier
        return versions


@dataclass
class Replica:
    """Holds what the driver knows about one engine."""

    number: int
    open_requests: int = 0
    unsent: dict[int, Request] = field(default_factory=dict)
    sent: dict[int, Versions] = field(default_factory=dict)
    returned: dict[int, Request] = field(default_factory=dict)
    """A pause found these still in the engine's queue. They go behind what arrives meanwhile."""
    cancelled: list[int] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    lockstep: Lockstep = field(init=False)
    busy_seconds: float = 0.0
    least_call_seconds: float = 0.0
    _calls: int = 0
    _busy_since: float = 0.0
    _last_arrival: float = 0.0

    def __post_init__(self) -> None:
        self.lockstep = Lockstep(self.changed)

    @property
    def has_work(self) -> bool:
        return bool(self.unsent or self.sent or self.cancelled)

    def next_call_seconds(self) -> float:
        """Returns the next call's length, which is also how long it may hold up what arrives."""
        now = time.perf_counter()
        if self.unsent:
            self._last_arrival = now
        seconds = SECONDS_PER_CALL * max(now - self._last_arrival, 1)
        return min(max(seconds, self.least_call_seconds), SECONDS_PER_CALL * MAX_CALL_STRETCH)

    def count_call(self, change: int, now: float) -> None:
        """Notes that a call of the engine has begun or ended. It is busy while it has one."""
        self.busy_seconds += now - self._busy_since if self._calls else 0
        self._calls, self._busy_since = self._calls + change, now
        self.changed.set()


@dataclass(eq=False)
class RequestGroup:
    """Names requests that belong together, such as all the turns of one prompt's episodes."""

    has_begun: bool = False
    """If False, no token had been drawn for them by the last pause."""


@dataclass
class GroupRoute:
    """Ties the requests of one group to a replica, which may keep their prefixes."""

    id: int
    group: RequestGroup
    replica: Replica
    open_requests: int = 0


@dataclass(frozen=True)
class OpenRequest:
    request: Request
    group: RequestGroup
    reply: asyncio.Future[Reply]


class Router:
    """Connects coroutines to engines. All its methods must be called on one event loop."""

    def __init__(self, engines: RemoteObject[Any], activities: Activities) -> None:
        self._engines, self._activities, self.ids = engines, activities, itertools.count()
        self._replicas = [Replica(number) for number in range(engines.workers.size)]
        self._routes: dict[RequestGroup, GroupRoute] = {}
        self._arrivals: list[tuple[Request, Replica, Hashable, bool]] = []
        self._open: dict[int, OpenRequest] = {}
        self._version: int | None = None  # None while the engines are paused
        self._resumed_at = 0.0
        self.drawn_tokens = 0

    @property
    def busy_seconds(self) -> float:
        """How long the engines have had work so far, on average."""
        return sum(replica.busy_seconds for replica in self._replicas) / len(self._replicas)

    def pumps(self) -> list[Coroutine[Any, Any, None]]:
        """Returns the coroutines that call the engines. They run until they are cancelled."""
        return [self._pump(replica) for replica in self._replicas]

    @contextmanager
    def route(self, group: RequestGroup, replica: int | None = None) -> Iterator[GroupRoute]:
        """Counts an open request on its group's replica. A new group gets the least busy one.

        A group without open requests keeps its replica until the next pause, for a later turn.
        """
        if group not in self._routes:
            allowed = self._replicas if replica is None else [self._replicas[replica]]
            least_busy = min(allowed, key=lambda each: each.open_requests)
            self._routes[group] = GroupRoute(next(self.ids), group, least_busy)
        route = self._routes[group]
        route.open_requests += 1
        route.replica.open_requests += 1
        try:
            yield route
        finally:
            route.open_requests -= 1
            route.replica.open_requests -= 1

    async def send(
        self, request: Request, route: GroupRoute, episode: Hashable = None, *, first: bool = False
    ) -> Reply:
        """Waits until a request ends, or is preempted midway. `first` puts it ahead of others."""
        loop, replica = asyncio.get_running_loop(), route.replica
        # A pump may wake between two coroutines that were started together. It must see all their
        # requests or none, or the batches, and so the rounding, would depend on timing.
        if not self._arrivals:
            loop.call_soon(self._queue_arrivals)
        self._arrivals.append((request, replica, episode, first))
        self._open[request.id] = OpenRequest(request, route.group, loop.create_future())
        try:
            return await self._open[request.id].reply
        finally:
            replica.lockstep.close_request(request.id)
            del self._open[request.id]
            replica.unsent.pop(request.id, None)
            replica.returned.pop(request.id, None)
            if replica.sent.pop(request.id, None) is not None:
                replica.cancelled.append(request.id)
                replica.changed.set()

    async def pause(self) -> None:
        """Preempts the requests that are in the engines, and sends no more until `resume`."""
        if self._version is None:
            return
        self._version, served_seconds = None, time.perf_counter() - self._resumed_at
        self._routes = {
            route.group: route for route in self._routes.values() if route.open_requests
        }
        try:
            preempted = await asyncio.wrap_future(self._engines.submit(Engine.pause))
        except Exception as error:
            self._fail(error)
            raise
        for replica, (outputs, queued) in zip(self._replicas, preempted, strict=True):
            self._deliver(replica, outputs)
            replica.least_call_seconds = QUEUED_CALL_SHARE * served_seconds if queued else 0.0
            for id_ in queued:
                if replica.sent.pop(id_, None) is not None:  # or else it was cancelled meanwhile
                    replica.returned[id_] = self._open[id_].request
            for id_ in replica.sent:  # it has kept its cache, or its last tokens are on their way
                self._open[id_].group.has_begun = True

    async def resume(self, version: int) -> None:
        """Lets requests reach the engines, which now hold the weights of `version`."""
        self._version, self._resumed_at = version, time.perf_counter()
        for replica in self._replicas:
            stayed = {id_: sent for id_, sent in replica.sent.items() if sent.present is None}
            replica.sent |= {id_: Versions(version, sent.earlier) for id_, sent in stayed.items()}
            replica.unsent, replica.returned = replica.unsent | replica.returned, {}
            replica.changed.set()

    def _queue_arrivals(self) -> None:
        for request, replica, episode, first in self._arrivals:
            if request.id in self._open:
                if first:
                    replica.unsent = {request.id: request} | replica.unsent
                replica.unsent[request.id] = request
                replica.lockstep.open_request(request.id, episode)
                replica.changed.set()
        self._arrivals = []

    async def _pump(self, replica: Replica) -> None:
        """Keeps an engine called. The tools of one call's replies run during the next call."""
        calls: deque[asyncio.Future[list[list[Output]]]] = deque()
        while True:
            await replica.lockstep.wait(lambda: replica.has_work and all(c.done() for c in calls))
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
        changes = Changes(
            [*replica.unsent.values()], replica.cancelled, replica.next_call_seconds()
        )
        if replica.lockstep.is_on:  # nothing may depend on timing
            new = sorted(changes.new, key=lambda request: (request.group, request.seed))
            changes = Changes(new, changes.cancelled, math.inf, STEPS_PER_CALL)
        replica.sent |= dict.fromkeys(replica.unsent, Versions(version))
        replica.unsent, replica.cancelled = {}, []
        call = asyncio.wrap_future(
            self._engines.scatter(Engine.generate, {replica.number: changes})
        )
        self._count_call(replica, +1)
        call.add_done_callback(lambda _: self._count_call(replica, -1))
        return call

    def _count_call(self, replica: Replica, change: int) -> None:
        now = time.perf_counter()
        replica.count_call(change, now)
        self._activities.count("generate", change, now)

    def _deliver(self, replica: Replica, outputs: list[Output]) -> None:
        for output in outputs:
            if (sent := replica.sent.pop(output.request_id, None)) is None:
                continue
            asked = self._open[output.request_id]
            self.drawn_tokens += len(output.tokens) - len(sent.earlier)
            asked.group.has_begun = True
            if output.stays:
                replica.sent[output.request_id] = Versions(None, sent.of(output))
            elif not asked.reply.done():
                asked.reply.set_result((output, sent.of(output)))
                replica.lockstep.close_request(output.request_id)

    def _fail(self, error: Exception) -> None:
        for asked in self._open.values():
            if not asked.reply.done():
                asked.reply.set_exception(error)

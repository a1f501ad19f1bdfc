"""Sends each request to a replica, and keeps the replicas' engines running."""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Coroutine, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from galley.cluster.group import RemoteObject
from galley.sampler.engine import Changes, Engine, Output, Request
from galley.sampler.lockstep import STEPS_PER_CALL, Lockstep

CALLS_IN_FLIGHT = 2
"""One call runs while the next is queued behind it, so that a device never waits for the driver."""
SECONDS_PER_CALL = 0.05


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
    lockstep: Lockstep = field(init=False)

    def __post_init__(self) -> None:
        self.lockstep = Lockstep(self.changed)

    @property
    def has_work(self) -> bool:
        return bool(self.unsent or self.sent or self.cancelled)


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
        self._arrivals: list[tuple[Request, Replica, Hashable]] = []
        self._replies: dict[int, asyncio.Future[tuple[Output, int]]] = {}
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

    async def send(
        self, request: Request, replica: Replica, episode: Hashable = None
    ) -> tuple[Output, int]:
        """Waits until a request finishes or is preempted. Returns its output and policy version."""
        loop = asyncio.get_running_loop()
        # A pump may wake between two coroutines that were started together. It must see all their
        # requests or none, or the batches, and so the rounding, would depend on timing.
        if not self._arrivals:
            loop.call_soon(self._queue_arrivals)
        self._arrivals.append((request, replica, episode))
        self._replies[request.id] = loop.create_future()
        try:
            return await self._replies[request.id]
        finally:
            replica.lockstep.close_request(request.id)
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
        for request, replica, episode in self._arrivals:
            if request.id in self._replies:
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
        changes = Changes(list(replica.unsent.values()), replica.cancelled, SECONDS_PER_CALL)
        if replica.lockstep.is_on:  # nothing may depend on timing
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
                replica.lockstep.close_request(output.request_id)

    def _fail(self, error: Exception) -> None:
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(error)

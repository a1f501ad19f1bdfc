"""A fleet of processes on hosts: hands out tasks, and finds the first cause of a failure."""

import pickle
import time
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from datetime import timedelta
from typing import Any

from galley.cluster.group import Fleet
from galley.cluster.host import Event
from galley.cluster.serve import Kind, Launch
from galley.cluster.wire import encode
from galley.cluster.worker import Task
from galley.errors import InputError, RunError, WorkerLost
from galley.exhaustion import exhaustion
from galley.plan.placement import WorkerSpec

# When a rank dies, its peers' collectives fail too; this long is allowed for finding the
# first cause.
CAUSE_SECONDS = 1.0


class HostedFleet(Fleet):
    cause_seconds = CAUSE_SECONDS

    def __init__(self, launch: Launch, timeout_seconds: float) -> None:
        self.platform, self.slots = launch.platform, launch.slots
        self.distributed, self.timeout_seconds = launch.distributed, timeout_seconds
        # Longer than the driver waits, so that it is not a waiting rank that gets the blame.
        self._patience = timedelta(seconds=timeout_seconds + 60)
        self._busy: set[WorkerSpec] = set()

    @abstractmethod
    def _send(self, tasks: Mapping[WorkerSpec, bytes]) -> None: ...

    @abstractmethod
    def _poll(self, seconds: float) -> list[Event]: ...

    def run(self, phase: str, tasks: Mapping[WorkerSpec, Task]) -> Iterator[tuple[WorkerSpec, Any]]:
        if self._busy:
            raise RunError(f"The workers ended in mid-task, before {phase}.")
        self._busy = set(tasks)
        try:
            self._send({slot: encode(task) for slot, task in tasks.items()})
            while self._busy:
                if not (events := self._wait(self.timeout_seconds)):
                    raise WorkerLost(
                        f"No answer during {phase}, within cluster.timeout_minutes, "
                        f"from {_names(self._busy)}."
                    )
                if any(event.kind not in (Kind.ITEM, Kind.DONE) for event in events):
                    raise self._failure(phase, events)
                for slot, kind, content in events:
                    if kind == Kind.ITEM:
                        yield slot, pickle.loads(content)
                    else:
                        self._busy.remove(slot)
        finally:
            if self._busy:  # some are in mid-task, and can no longer be brought into step
                self.close()

    def _wait(self, seconds: float) -> list[Event]:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if events := self._poll(left):
                return events
        return []

    def _failure(self, phase: str, events: list[Event]) -> Exception:
        deadline = time.monotonic() + self.cause_seconds
        while all(event.kind not in (Kind.DIED, Kind.REFUSED) for event in events):
            if not (more := self._wait(deadline - time.monotonic())):
                break
            events += more
        first = {event.kind: event for event in reversed(events)}
        if Kind.DIED in first:
            cause = first[Kind.DIED].content
            dead = [event.slot for event in events if event[1:] == (Kind.DIED, cause)]
            return WorkerLost(f"{_capital(_names(dead))} died during {phase}, {cause.decode()}.")
        if Kind.REFUSED in first:
            return InputError(first[Kind.REFUSED].content.decode())
        for event in (event for event in events if event.kind == Kind.FAILED):
            if plain := exhaustion(phase, str(event.slot), event.content.decode()):
                return plain
        slot, _, details = first[Kind.FAILED]
        silent = self._busy - {event.slot for event in events if event.kind != Kind.ITEM}
        late = f" No answer had come from {_names(silent)}." if silent else ""
        return RunError(f"{_capital(str(slot))} failed during {phase}.{late}\n{details.decode()}")


def _names(slots: Collection[WorkerSpec]) -> str:
    return ", ".join(map(str, sorted(slots, key=lambda slot: (slot.role, slot.number))))


def _capital(text: str) -> str:
    return text if text.startswith("vLLM") else text[0].upper() + text[1:]

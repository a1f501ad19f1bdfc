"""The processes of one node. The local launcher holds a Host; under Ray, each node's actor does."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from galley.cluster.serve import Kind, Launch, serve
from galley.cluster.worker import Rendezvous
from galley.environment import environment
from galley.plan.placement import WorkerSpec
from galley.platform import Network, Platform
from galley.processes import main_hidden

SHUTDOWN_SECONDS = 10.0
UNBLOCKED_BYTES = 4096  # what any empty socket takes


class Event(NamedTuple):
    slot: WorkerSpec
    kind: Kind
    content: bytes


class Host:
    def __init__(self, launch: Launch, node: int, rendezvous: Rendezvous, network: Network) -> None:
        self._lines: dict[WorkerSpec, Connection] = {}
        self._processes: dict[WorkerSpec, Any] = {}
        self._dead: set[WorkerSpec] = set()
        resource_tracker.ensure_running()  # starting it unblocks signals
        for slot in (slot for slot in launch.slots if slot.node == node):
            method = launch.platform.start_method if slot.role == "rank" else "spawn"
            context: Any = multiprocessing.get_context(method)
            context.set_forkserver_preload(
                [serve.__module__, f"{__package__}.forkserver_hook", *launch.preload]
            )
            self._lines[slot], theirs = context.Pipe()
            variables = _variables(launch.platform, slot, network)
            process = context.Process(
                target=serve, args=(theirs, launch, slot, rendezvous, variables)
            )
            with environment(variables), main_hidden(), _sigterm_blocked():
                process.start()
            self._processes[slot] = process
            theirs.close()

    def send(self, tasks: Mapping[WorkerSpec, bytes]) -> None:
        """Never waits: a frozen process reads nothing, and the driver's timeout must still run."""
        for slot, task in tasks.items():
            if len(task) <= UNBLOCKED_BYTES:
                _write(self._lines[slot], task)
            else:
                threading.Thread(target=_write, args=(self._lines[slot], task), daemon=True).start()

    def poll(self, seconds: float) -> list[Event]:
        """What has come, after waiting that long for the first. Idle processes are watched too."""
        alive = [slot for slot in self._processes if slot not in self._dead]
        # A process's children may hold its line open after it has died.
        watched = [w for s in alive for w in (self._lines[s], self._processes[s].sentinel)]
        wait(watched, seconds)
        return [event for slot in alive for event in self._drain(slot)]

    def close(self, *, idle: bool = False) -> None:
        """Idle replicas get time to give back their shared memory."""
        for line in self._lines.values():
            line.close()
        processes, self._processes = self._processes, {}
        for slot, process in processes.items():
            if idle and slot.role == "replica":
                process.join(SHUTDOWN_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # it may not lead its group yet
        for process in processes.values():
            process.join()

    def _drain(self, slot: WorkerSpec) -> Iterator[Event]:
        line, process = self._lines[slot], self._processes[slot]
        try:
            while line.poll():
                message = line.recv_bytes()
                yield Event(slot, Kind(message[0]), message[1:])
        except (EOFError, OSError):
            process.join(SHUTDOWN_SECONDS)
        if (code := process.exitcode) is not None:
            self._dead.add(slot)
            cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
            if code == -signal.SIGKILL:
                cause += ", as when the host runs out of memory"
            yield Event(slot, Kind.DIED, f"with {cause}".encode())


def _write(line: Connection, task: bytes) -> None:
    with suppress(OSError, TypeError):  # the process died, which `poll` reports, or the line closed
        line.send_bytes(task)


def _variables(platform: Platform, slot: WorkerSpec, network: Network) -> dict[str, str]:
    """The user's own settings come before the platform's defaults."""
    defaults = platform.worker_environment(network)
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if slot.role == "replica":
        variables |= platform.replica_environment(slot.devices)
    return variables


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Processes inherit this. Schedulers signal them all, and they are still needed to save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

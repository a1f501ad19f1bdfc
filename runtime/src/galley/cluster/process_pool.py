"""Collects the workers' results and names the cause of a failure, for both launchers."""

import pickle
import signal
import threading
from abc import abstractmethod
from collections.abc import Collection, Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, as_completed, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

from galley.cluster.pool import WorkerPool
from galley.cluster.worker import Task
from galley.cluster.worker_process import Launch, TaskError
from galley.errors import InputError, RunError, WorkerLost
from galley.exhaustion import exhaustion
from galley.pickling import dumps
from galley.plan.placement import WorkerSpec

SHUTDOWN_SECONDS = 10.0
CALLS_PER_WORKER = 4
"""So many calls to each worker are watched at once. Later ones wait for their turn."""

Reply = Future[bytes | TaskError]
"""This is the future of a call to `WorkerProcess.run`. It raises if the process has died."""


class ProcessPool(WorkerPool):
    """Gives each worker a process. A failure ends them all, as ranks cannot get back in step."""

    cause_seconds = 1.0
    """When a rank dies, its peers' collectives fail too. The death may take this long to show."""

    def __init__(self, launch: Launch, timeout_seconds: float) -> None:
        self.platform, self.specs = launch.platform, launch.specs
        self.distributed, self.timeout_seconds = launch.distributed, timeout_seconds
        # This is longer than the driver waits, so that a rank that only waits is not blamed.
        self._collective_timeout = timedelta(seconds=timeout_seconds + 60)
        self._waiters = ThreadPoolExecutor(CALLS_PER_WORKER * len(self.specs), "galley-call")
        self._submitting, self._failing = threading.Lock(), threading.Lock()
        self._open: dict[Reply, tuple[str, WorkerSpec]] = {}
        self._deaths: dict[WorkerSpec, str] = {}
        self._first_death: Future[Any] = Future()
        self._failure: Exception | None = None

    @abstractmethod
    def _send(self, task: bytes, workers: Collection[WorkerSpec]) -> list[Reply]:
        """Calls `WorkerProcess.run` with one task on each of these workers. It must not block."""

    @abstractmethod
    def _end_workers(self, *, idle: bool) -> None:
        """Ends every worker, and returns when they are gone. It may be called more than once.

        If they are idle, the replicas first get `SHUTDOWN_SECONDS` for `WorkerProcess.close`.
        """

    def _note_deaths(self, workers: Collection[WorkerSpec], cause: str) -> None:
        """Records that workers have died, busy or idle. `cause` completes "died during X, ..."."""
        self._deaths |= {worker: cause for worker in workers if worker not in self._deaths}
        with suppress(InvalidStateError):
            self._first_death.set_result(None)

    def submit(self, phase: str, tasks: Mapping[WorkerSpec, Task]) -> Future[list[Any]]:
        sharing: dict[int, list[WorkerSpec]] = {}
        for worker, task in tasks.items():
            sharing.setdefault(id(task), []).append(worker)
        pickled = [(dumps(tasks[workers[0]]), workers) for workers in sharing.values()]
        replies: dict[WorkerSpec, Reply] = {}
        with self._submitting:  # every rank must get the calls, and their collectives, in one order
            if self._failure:
                message = f"The workers ended in mid-task, before {phase}. {self._failure}"
                raise type(self._failure)(message)
            for payload, workers in pickled:
                replies |= zip(workers, self._send(payload, workers), strict=True)
            self._open |= {reply: (phase, worker) for worker, reply in replies.items()}
            return self._waiters.submit(self._results, phase, [replies[w] for w in tasks])

    def close(self) -> None:
        with self._failing:  # a call that has failed may be ending the workers at this moment
            with self._submitting:
                idle = not self._failure and all(reply.done() for reply in self._open)
                self._failure = self._failure or RunError("The workers have been closed.")
            try:
                self._end_workers(idle=idle)
            finally:  # wakes the open calls, even if their replies will never come
                self._note_deaths(self.specs, "when the workers were closed")
        self._waiters.shutdown(wait=False)

    def _results(self, phase: str, replies: list[Reply]) -> list[Any]:
        arriving = as_completed([*replies, self._first_death], self.timeout_seconds)
        try:
            for _, reply in zip(replies, arriving, strict=False):
                if reply.exception() or not isinstance(reply.result(), bytes):  # or it is a death
                    raise self._fail(phase, timed_out=False)
        except TimeoutError:
            raise self._fail(phase, timed_out=True) from None
        with self._submitting:
            for reply in replies:
                del self._open[reply]
        return [pickle.loads(reply.result()) for reply in replies]  # type: ignore[arg-type]

    def _fail(self, phase: str, *, timed_out: bool) -> Exception:
        """Ends the workers, and returns the first failure, which every open call then raises."""
        with self._failing:
            if not self._failure:
                failure = self._timeout(phase) if timed_out else self._first_cause(phase)
                with self._submitting:
                    self._failure = failure
                self._end_workers(idle=False)
            return self._failure

    def _timeout(self, phase: str) -> WorkerLost:
        return WorkerLost(
            f"No answer during {phase}, within cluster.timeout_minutes, "
            f"from {_names(self._silent(phase))}."
        )

    def _first_cause(self, phase: str) -> Exception:
        """Returns the failure that caused the others, since one rank's makes its peers fail too."""
        if not any(error.is_bad_input for _, _, error in self._errors()):
            wait([self._first_death], self.cause_seconds if self._errors() else SHUTDOWN_SECONDS)
        calls = self._open.copy()
        if deaths := self._deaths.copy():
            cause = next(iter(deaths.values()))
            dead = [worker for worker in deaths if deaths[worker] == cause]
            # Another group's call may have noticed the death first.
            phase = next((name for name, worker in calls.values() if worker in dead), phase)
            return WorkerLost(f"{_capital(_names(dead))} died during {phase}, {cause}.")
        if not (errors := self._errors()):
            broken = next(reply for reply in calls if reply.done() and reply.exception())
            phase, worker = calls[broken]
            return WorkerLost(f"The call to {worker} broke during {phase}: {broken.exception()!r}")
        for _, _, error in errors:
            if error.is_bad_input:
                return InputError(error.text)
        for phase, worker, error in errors:
            if plain := exhaustion(phase, str(worker), error.text):
                return plain
        phase, worker, error = min(errors, key=lambda failed: failed[2].time)
        silent = self._silent(phase)
        late = f" No answer had come from {_names(silent)}." if silent else ""
        return RunError(f"{_capital(str(worker))} failed during {phase}.{late}\n{error.text}")

    def _errors(self) -> list[tuple[str, WorkerSpec, TaskError]]:
        return [
            (phase, worker, result)
            for reply, (phase, worker) in self._open.copy().items()
            if reply.done() and not reply.exception()
            if isinstance(result := reply.result(), TaskError)
        ]

    def _silent(self, phase: str) -> set[WorkerSpec]:
        calls = self._open.copy().items()
        return {worker for reply, (name, worker) in calls if name == phase and not reply.done()}


def describe_exit(code: int) -> str:
    """Returns the cause of a death for `_note_deaths`. A negative code is a signal."""
    if code == -signal.SIGKILL:
        return "with signal SIGKILL, as when the host runs out of memory"
    return f"with signal {signal.Signals(-code).name}" if code < 0 else f"with exit status {code}"


def _names(workers: Collection[WorkerSpec]) -> str:
    return ", ".join(map(str, sorted(workers, key=lambda worker: (worker.role, worker.number))))


def _capital(text: str) -> str:
    return text if text.startswith("vLLM") else text[0].upper() + text[1:]

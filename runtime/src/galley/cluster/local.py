"""Several ranks on this host, each a process."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any
from unittest import mock

import torch.distributed as dist

from galley.cluster.group import Task, Worker, WorkerGroup
from galley.errors import InputError, RunError
from galley.platform import Platform

# When a rank dies, its peers' collectives fail too; this long is allowed for finding the
# first cause.
CAUSE_SECONDS = 1.0
ITEM, DONE, REFUSED, FAILED = "item", "done", "refused", "failed"


class LocalGroup(WorkerGroup):
    distributed = True

    def __init__(
        self, platform: Platform, size: int, timeout_seconds: float, preload: Sequence[str] = ()
    ) -> None:
        """Where ranks are forked, the `preload` modules are imported once for all of them."""
        self.platform, self.size, self._timeout = platform, size, timeout_seconds
        self._scratch = TemporaryDirectory(prefix="galley-")
        self._connections: list[Connection] = []
        self._processes: list[Any] = []
        context: Any = multiprocessing.get_context(platform.start_method)
        context.set_forkserver_preload([__name__, *preload])
        with _starting_workers(platform):
            for rank in range(size):
                ours, theirs = context.Pipe()
                store = f"file://{self._scratch.name}/store"
                arguments = (theirs, platform, rank, size, store, timeout_seconds)
                self._processes.append(context.Process(target=_serve, args=arguments))
                self._processes[-1].start()
                self._connections.append(ours)
                theirs.close()

    def run(self, phase: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        busy = {connection: rank for rank, connection in enumerate(self._connections)}
        try:
            for (connection, rank), task in zip(busy.items(), tasks, strict=True):
                try:
                    connection.send_bytes(pickle.dumps(task))
                except OSError:
                    raise self._failure(phase, rank, "", busy) from None
            while busy:
                if not (readable := wait(list(busy), self._timeout)):
                    late = ", ".join(map(str, busy.values()))
                    raise RunError(
                        f"No answer during {phase}, within cluster.timeout_minutes, "
                        f"from rank {late}."
                    )
                for ready in readable:
                    connection, rank = next(item for item in busy.items() if item[0] is ready)
                    kind, content = _receive(connection)
                    if kind == ITEM:
                        yield rank, content
                    elif kind == DONE:
                        del busy[connection]
                    elif kind == REFUSED:
                        raise InputError(content)
                    else:
                        raise self._failure(phase, rank, content, busy)
        finally:
            if busy:  # some ranks are in mid-task, and can no longer be brought into step
                self.close()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        for connection in self._connections:
            connection.close()
        self._scratch.cleanup()

    def _failure(
        self, phase: str, rank: int, details: str, busy: dict[Connection, int]
    ) -> RunError:
        wait([process.sentinel for process in self._processes], CAUSE_SECONDS)
        for dead, process in enumerate(self._processes):
            if process.exitcode is not None:
                code = process.exitcode
                cause = (
                    f"signal {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
                )
                return RunError(f"Rank {dead} died during {phase}, with {cause}.")
        silent = [other for line, other in busy.items() if other != rank and not line.poll()]
        late = f" These ranks had not answered: {', '.join(map(str, silent))}." if silent else ""
        return RunError(f"Rank {rank} failed during {phase}.{late}\n{details}")


def _receive(connection: Connection) -> tuple[str, Any]:
    try:
        message: tuple[str, Any] = pickle.loads(connection.recv_bytes())
    except (EOFError, OSError):
        return FAILED, ""
    return message


@contextmanager
def _starting_workers(platform: Platform) -> Iterator[None]:
    """Hides the user's script, which multiprocessing would otherwise run again in each rank."""
    environment = {**platform.worker_environment(), **os.environ}
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        with mock.patch.dict(os.environ, environment):
            yield
    finally:
        sys.modules["__main__"] = main


def _serve(
    connection: Connection, platform: Platform, rank: int, size: int, store: str, timeout: float
) -> None:
    gc.freeze()  # or the collector would write to, and so copy, every page shared by forking
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver decides what Ctrl-C means
    threading.Thread(target=_exit_with_driver, daemon=True).start()
    worker = Worker(rank, platform, platform.claim_device(rank, size), distributed=True)
    # Longer than the driver waits, so that it is not a waiting rank that gets the blame.
    patience = timedelta(seconds=timeout + 60)
    dist.init_process_group(
        platform.collective_backend, store, patience, rank=rank, world_size=size
    )

    def send(kind: str, content: Any = None) -> None:
        # Plain pickle: multiprocessing's own would keep a file descriptor open for each tensor.
        connection.send_bytes(pickle.dumps((kind, content)))

    def perform(task: Task) -> None:
        for item in task(worker):
            send(ITEM, item)
        send(DONE)

    while True:
        try:
            perform(pickle.loads(connection.recv_bytes()))
        except InputError as error:
            send(REFUSED, str(error))
        except Exception:
            if connection.poll():  # nothing is sent in mid-task, so the driver has gone
                return
            send(FAILED, traceback.format_exc())


def _exit_with_driver() -> None:
    driver = multiprocessing.parent_process()
    assert driver is not None
    driver.join()
    os._exit(1)

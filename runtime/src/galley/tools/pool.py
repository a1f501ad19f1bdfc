"""Lends out the worker processes in which the user's tools, environments and programs run."""

import asyncio
import os
import resource
import signal
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from multiprocessing import Pipe, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from galley.errors import InputError, WorkerLost
from galley.recipe.agent import Agent
from galley.tools.worker import Raised, ToolRequest, ToolWorker, fork_workers
from galley.user_process import UserProcess, safe_path

WORKERS_PER_CORE, MIN_DEFAULT_WORKERS, MAX_DEFAULT_WORKERS = 16, 128, 1024
# A call that has not ended this long after it was interrupted is killed with its process.
GRACE_SECONDS = 1.0
CLOSING_SECONDS = 5.0
SPARE_FILES = 1024


class CallFailed(Exception):
    """The user's code raised, ran out of time or ended its process."""

    def __init__(self, kind: str, message: str, cause: str) -> None:
        """`message` is what the model is told, and `cause` continues a sentence for the user."""
        super().__init__(message)
        self.kind, self.cause, self.timed_out = kind, cause, kind == "timeout"


class ToolProcess:
    """The driver's end of one worker. After a kill, the next request starts a new process."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self._connection: Connection | None = None
        self._pid: int | None = None

    @property
    def is_alive(self) -> bool:
        """True if the process runs. An idle one sends nothing, so input means that it has ended."""
        return self._connection is not None and not self._connection.poll()

    async def start(self) -> None:
        if self.is_alive:
            return
        self.kill()
        self._connection, theirs = Pipe()
        try:
            with theirs:
                send_handle(self._parent, theirs.fileno(), None)
            self._pid = await _receive(self._connection)
        except BaseException as error:
            self.kill()
            if isinstance(error, OSError | EOFError):
                raise WorkerLost("The process that starts the agent's workers has ended.") from None
            raise

    async def run(self, request: ToolRequest) -> Any:
        """Returns the request's result, or raises CallFailed or InputError."""
        await self.start()
        assert self._connection is not None
        try:
            self._connection.send(request)
            async with asyncio.timeout(request.timeout and request.timeout + GRACE_SECONDS):
                result = await _receive(self._connection)
        except TimeoutError as error:
            self.kill()
            result = error
        except (OSError, EOFError):
            self.kill()
            raise CallFailed("crash", "The tool crashed.", "ended its process") from None
        except BaseException:  # its answer would go to the next request
            self.kill()
            raise
        if isinstance(result, TimeoutError):
            cause = f"ran out of time after {request.timeout:g} seconds"
            raise CallFailed("timeout", "The tool ran out of time.", cause)
        if isinstance(result, Raised):
            cause = f"raised {result.kind}: {result.message:.500}{result.place}"
            raise CallFailed(result.kind, result.message or result.kind, cause)
        if isinstance(result, InputError):
            raise result
        return result

    def begin_closing(self) -> None:
        if self._connection and self.is_alive:
            with suppress(OSError):
                self._connection.send(ToolRequest(ToolWorker.close, ()))

    def close(self, deadline: float) -> None:
        """Kills the process once it has answered `begin_closing`, or at the deadline."""
        if self._connection:
            self._connection.poll(max(deadline - time.monotonic(), 0))
        self.kill()

    def kill(self) -> None:
        """Ends the process, and all that it has started."""
        if self._pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
        if self._connection:
            self._connection.close()
        self._connection = self._pid = None


class ToolPool:
    """Gives each borrower a process of its own, so that no call can hold up or kill another."""

    def __init__(self, settings: Agent) -> None:
        """Loads the user's files, and raises InputError if they do not load."""
        by_cores = WORKERS_PER_CORE * (os.cpu_count() or 1)
        size = settings.workers or min(max(by_cores, MIN_DEFAULT_WORKERS), MAX_DEFAULT_WORKERS)
        _allow_open_files(2 * size + SPARE_FILES)  # a program also connects to the endpoint
        self._connection, theirs = Pipe()
        code = settings.tools, settings.environment, settings.function
        self._parent = UserProcess(target=fork_workers, args=(theirs, *code), daemon=True)
        self.processes = [ToolProcess(self._connection) for _ in range(size)]
        self._idle: asyncio.LifoQueue[ToolProcess] = asyncio.LifoQueue()
        for process in reversed(self.processes):
            self._idle.put_nowait(process)
        with safe_path():
            resource_tracker.ensure_running()
        with theirs:
            self._parent.start()
        try:
            loaded = self._connection.recv()
        except EOFError:
            loaded = InputError(f"{', '.join(settings.references)} ended its process on loading.")
        if isinstance(loaded, InputError):
            self.close()
            raise loaded
        self.files: list[Path] = loaded
        """The user's files, and the local modules that they import as they load."""

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[ToolProcess]:
        process = await self._idle.get()
        try:
            yield process
        finally:
            self._idle.put_nowait(process)

    def close(self) -> None:
        close_processes(self.processes)
        self._parent.terminate()
        self._parent.join()
        self._connection.close()


def close_processes(processes: Sequence[ToolProcess]) -> None:
    """Ends idle processes, and first gives their environments some time to clean up."""
    for process in processes:
        process.begin_closing()
    deadline = time.monotonic() + CLOSING_SECONDS
    for process in processes:
        process.close(deadline)


async def _receive(connection: Connection) -> Any:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor := connection.fileno(), is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)
    return connection.recv()


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))

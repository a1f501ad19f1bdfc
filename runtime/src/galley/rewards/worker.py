"""The process that calls reward functions, so that a stuck call can be killed.

It imports neither torch nor pydantic, since it starts again after each kill.
"""

import asyncio
import inspect
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from io import TextIOWrapper
from multiprocessing.context import SpawnContext, SpawnProcess
from pathlib import Path
from typing import Any

from galley.credentials import redacted
from galley.environment import environment
from galley.errors import InputError
from galley.processes import REWARD_WORKER_VARIABLE, main_hidden
from galley.rewards.loading import Call, RewardFunction, local_files
from galley.rewards.results import TIMED_OUT, RewardResult, read_group_results, read_result

# Async calls that share a worker begin within this time, so they all reach their limit together.
START_SECONDS = 0.5
# An event loop that was blocked for this share of the limit may have made a sound call late.
BLOCKED_SHARE = 0.1
# With asyncio's few threads, a call to `to_thread` would spend its time behind stuck ones.
MOST_THREADS = 1024
SAFE_PATH_VARIABLE = "PYTHONSAFEPATH"
MESSAGES_HINT = (
    " (where a prompt is text, so are its completions, unless the function declares "
    "`completions: list[list[dict]]`)"
)


class Retry(Enum):
    """Says that a call has no result because of the calls that shared its event loop."""

    TOGETHER = auto()
    ALONE = auto()


Outcome = list[RewardResult] | InputError | Retry


@dataclass(frozen=True)
class Loaded:
    """What the driver needs to know of the functions, which it never imports itself."""

    group_terms: set[int]
    async_terms: set[int]
    message_terms: set[int]
    files: list[Path]


def safe_path() -> AbstractContextManager[None]:
    """Keeps a `signal.py` in the working directory from breaking a new Python as it starts."""
    return environment({SAFE_PATH_VARIABLE: os.environ.get(SAFE_PATH_VARIABLE) or "galley"})


class WorkerProcess(SpawnProcess):
    """The process that pebble starts and stops for each worker."""

    def start(self) -> None:
        with main_hidden(), safe_path():
            super().start()

    def terminate(self) -> None:
        """Kills the worker and whatever the reward has started. Workers ignore SIGTERM."""
        assert self.pid is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.kill()  # it may not lead its group yet


class WorkerContext(SpawnContext):
    Process = WorkerProcess


_functions: list[RewardFunction] = []
_loaded: Loaded | InputError
# One loop serves the whole run, since a client that a reward keeps is tied to its loop.
_runner = asyncio.Runner()


def initialize(terms: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
    """Prepares a new worker, and loads each function with its arguments."""
    global _loaded
    os.setsid()  # Ctrl-C is the driver's to handle
    signal.signal(signal.SIGTERM, lambda *_: None)  # the driver still finishes its step
    # A reward ends its own forks with that signal, as when it limits a check's time.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    _end_with_driver()
    os.environ[REWARD_WORKER_VARIABLE] = "1"
    if os.environ.get(SAFE_PATH_VARIABLE) == "galley":  # a reward's own scripts need their folder
        del os.environ[SAFE_PATH_VARIABLE]
    multiprocessing.set_start_method(None, force=True)  # a reward's own processes get the default
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, write_through=True)
    _runner.get_loop().set_default_executor(ThreadPoolExecutor(MOST_THREADS))
    imported = set(sys.modules)
    try:
        _functions[:] = [RewardFunction(*term) for term in terms]
    except InputError as error:
        _loaded = error
        return
    _loaded = Loaded(
        {term for term, function in enumerate(_functions) if function.scores_groups},
        {term for term, function in enumerate(_functions) if function.is_async},
        {term for term, function in enumerate(_functions) if function.takes_messages},
        local_files(sys.modules.keys() - imported),
    )


def _end_with_driver() -> None:
    """Has a shell kill this process group when the driver's end of a pipe closes.

    A thread could not do it while a reward is stuck in C and holds the interpreter's lock.
    """
    driver = multiprocessing.parent_process()
    assert driver is not None
    script = "trap '' TERM; read -r _; kill -s KILL 0"
    command = ["/bin/sh", "-c", script, "galley.rewards.watchdog"]
    subprocess.Popen(command, stdin=driver.sentinel, stdout=subprocess.DEVNULL)


def describe() -> Loaded:
    if isinstance(_loaded, InputError):
        raise _loaded
    return _loaded


def run_calls(calls: Sequence[Call], timeout: float) -> tuple[list[Outcome], bool]:
    """Returns each call's outcome, and whether the first call was async."""
    describe()
    # The first begins outside the loop, so that a plain function may run a loop of its own.
    first = _Attempt(calls[0])
    is_async = inspect.isawaitable(first.returned)
    if is_async or len(calls) > 1:
        outcomes = _runner.run(_run_together(first, calls[1:], timeout))
    else:
        outcomes = [first.outcome()]
    with suppress(AttributeError, ValueError):  # code that a reward ran may have closed it
        sys.stdout.flush()
    return outcomes, is_async


class _Attempt:
    """Calls a function, and holds what it returned or raised and what it logged."""

    def __init__(self, call: Call) -> None:
        self._call, self._function = call, _functions[call.term]
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}
        self.timed_out = False
        try:
            loggers = {"log_metric": self._log_metric, "log_extra": self._log_extra}
            self.returned = self._function(call, loggers)  # type: ignore[arg-type]
            if self._function.scores_groups and isinstance(self.returned, Iterator):
                self.returned = list(self.returned)  # a generator does its work only now
        except BaseException as error:  # sys.exit too
            self.returned = error

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(str(name), []).append(float(value))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._columns.setdefault(str(column), []).extend(map(_as_cell, values))

    async def finish(self, timeout: float) -> None:
        if inspect.isawaitable(self.returned):
            try:
                async with asyncio.timeout(timeout) as limit:
                    self.returned = await self.returned
            except BaseException as error:
                self.returned, self.timed_out = error, limit.expired()

    def outcome(self) -> Outcome:
        returned, count = self.returned, len(self._call.responses)
        if isinstance(returned, BaseException):
            failure = f"raised {type(returned).__name__}: {returned!s:.500}"
            if self._function.scores_groups and "string indices" in failure:
                failure += MESSAGES_HINT
            return [TIMED_OUT if self.timed_out else RewardResult(failure=failure)] * count
        try:
            if not self._function.scores_groups:
                return [read_result(returned)]
            results = read_group_results(returned, count)
        except InputError as error:
            return error
        metrics = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        return [
            replace(
                result,
                metrics=metrics,
                extra={name: cells[i] for name, cells in self._columns.items() if i < len(cells)},
            )
            for i, result in enumerate(results)
        ]


def _as_cell(value: Any) -> Any:
    """Returns a logged value in a form that JSON can hold and that shows no secret."""
    is_plain = value is None or (type(value) in (bool, int, float) and math.isfinite(value))
    return value if is_plain else redacted(str(value))


async def _run_together(first: _Attempt, others: Sequence[Call], timeout: float) -> list[Outcome]:
    started, blocked = time.monotonic(), 0.0

    async def measure_blocking() -> None:
        nonlocal blocked
        while True:
            due = time.monotonic() + 0.05
            await asyncio.sleep(0.05)
            blocked += time.monotonic() - due

    async def run(call: Call | None) -> Outcome:
        if call and time.monotonic() - started > START_SECONDS:
            return Retry.TOGETHER
        attempt = _Attempt(call) if call else first
        await attempt.finish(timeout)
        if attempt.timed_out and others and blocked > BLOCKED_SHARE * timeout:
            return Retry.ALONE
        return attempt.outcome()

    monitor = asyncio.create_task(measure_blocking())
    outcomes = await asyncio.gather(*map(run, (None, *others)))
    monitor.cancel()
    return outcomes

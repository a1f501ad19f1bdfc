"""Calls reward functions in a process of their own, so that a stuck call can be killed.

It imports neither torch nor pydantic, since it starts again after each kill.
"""

import asyncio
import inspect
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.context import SpawnContext
from pathlib import Path
from typing import Any

from galley.credentials import redacted
from galley.errors import InputError
from galley.rewards.loading import Call, RewardFunction
from galley.rewards.pickling import unpickle_functions
from galley.rewards.results import TIMED_OUT, RewardResult, read_group_results, read_result
from galley.user_code import local_modules
from galley.user_process import UserProcess, prepare_for_user_code

POLL_SECONDS = 0.05
# With asyncio's few threads, a call to `to_thread` would spend its time behind stuck ones.
MAX_THREADS = 1024
MESSAGES_HINT = (
    " (where a prompt is text, so are its completions, unless the function declares "
    "`completions: list[list[dict]]`)"
)


Outcome = list[RewardResult] | InputError


@dataclass(frozen=True)
class Loaded:
    """Tells the driver what it needs to know of the functions, since it never imports them."""

    group_terms: set[int]
    message_terms: set[int]
    conversation_terms: set[int]
    environment_terms: set[int]
    terms_needing_environments: set[int]
    files: list[Path]


class WorkerContext(SpawnContext):
    Process = UserProcess


_functions: list[RewardFunction] = []
_loaded: Loaded | InputError
# One loop serves the whole run, since a client that a reward keeps is tied to its loop.
_runner = asyncio.Runner()
_running: dict[int, asyncio.Task[Outcome]] = {}


def initialize(terms: Sequence[tuple[str, Mapping[str, Any]]], pickled: bytes | None) -> None:
    """Prepares a new worker, and loads each function with its arguments."""
    global _loaded
    prepare_for_user_code()
    _runner.get_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
    imported = set(sys.modules)
    try:
        passed = unpickle_functions(pickled) if pickled else {}
        _functions[:] = [RewardFunction(*term, passed) for term in terms]
    except InputError as error:
        _loaded = error
        return
    _loaded = Loaded(
        {term for term, function in enumerate(_functions) if function.scores_groups},
        {term for term, function in enumerate(_functions) if function.takes_messages},
        {term for term, function in enumerate(_functions) if function.takes_conversation},
        {term for term, function in enumerate(_functions) if function.takes_environments},
        {term for term, function in enumerate(_functions) if function.needs_environments},
        list(local_modules(sys.modules.keys() - imported)),
    )


def describe() -> Loaded:
    if isinstance(_loaded, InputError):
        raise _loaded
    return _loaded


def advance(calls: Mapping[int, Call], timeout: float) -> dict[int, Outcome]:
    """Begins these calls, and returns the outcome of each call that has ended, by its number.

    An async call goes on in later visits, so that the worker can take others meanwhile.
    """
    describe()
    outcomes, loop = {}, _runner.get_loop()
    for number, call in calls.items():
        attempt = _Attempt(call)  # outside the loop, so that a plain function may run its own
        if inspect.isawaitable(attempt.returned):
            _running[number] = loop.create_task(attempt.finish(timeout))
        else:
            outcomes[number] = attempt.outcome()
    if _running:
        seconds, first = 0 if calls else POLL_SECONDS, asyncio.FIRST_COMPLETED
        loop.run_until_complete(asyncio.wait(_running.values(), timeout=seconds, return_when=first))
    for number in [number for number, task in _running.items() if task.done()]:
        outcomes[number] = _running.pop(number).result()
    with suppress(AttributeError, ValueError):  # code that a reward ran may have closed it
        sys.stdout.flush()
    return outcomes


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

    async def finish(self, timeout: float) -> Outcome:
        try:
            async with asyncio.timeout(timeout) as limit:
                self.returned = await self.returned
        except BaseException as error:
            self.returned, self.timed_out = error, limit.expired()
        return self.outcome()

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

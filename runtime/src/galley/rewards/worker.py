"""A process that calls reward functions, so that a stuck call can be killed. It needs no torch."""

import asyncio
import inspect
import math
import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any

from galley.errors import InputError
from galley.recipe.reward import Reward, RewardTerm
from galley.rewards.loading import RewardFunction, load_reward

CONCURRENT_CALLS = 32
TOTAL_KEYS = ("score", "reward")
Item = tuple[int, str, Mapping[str, Any]]


@dataclass(frozen=True)
class Score:
    total: float = 0.0
    correct: bool = False
    parts: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    """Why a function gave no score."""
    timed_out: bool = False
    refusal: str | None = None
    """What the function returned, if it is no score at all. The run stops."""


class Judge:
    """Sends `(index, None)` when it takes up or lays down an answer, and `(index, score)` last."""

    def __init__(self, settings: Reward, connection: Connection) -> None:
        self._settings, self._connection = settings, connection
        self._terms = settings.terms
        self._functions = [load_reward(term.function, term.arguments) for term in self._terms]
        # One loop for the whole run, since a client that a reward keeps is tied to its loop.
        self._runner = asyncio.Runner()

    def score_all(self, items: Sequence[Item]) -> None:
        """Plain functions run outside the loop, so that they may start one of their own."""
        unfinished = {}
        for index, response, row in items:
            self._connection.send((index, None))
            results = [_attempt(function, response, row) for function in self._functions]
            if any(map(inspect.isawaitable, results)):
                unfinished[index] = results
            self._connection.send((index, None if index in unfinished else self._combine(results)))
        if unfinished:
            self._runner.run(self._finish(unfinished))

    async def _finish(self, unfinished: dict[int, list[Any]]) -> None:
        room = asyncio.Semaphore(CONCURRENT_CALLS)

        async def awaited(result: Any) -> Any:
            if inspect.isawaitable(result):
                return await asyncio.wait_for(result, self._settings.timeout_seconds)
            return result

        async def finish(index: int, results: list[Any]) -> None:
            async with room:
                self._connection.send((index, None))
                done = await asyncio.gather(*map(awaited, results), return_exceptions=True)
                self._connection.send((index, self._combine(done)))

        await asyncio.gather(*(finish(*item) for item in unfinished.items()))

    def _combine(self, results: Sequence[Any]) -> Score:
        """An extra reward that fails adds nothing; the first takes the whole score with it."""
        score = Score()
        for position, (term, result) in enumerate(zip(self._terms, results, strict=True)):
            if isinstance(result, BaseException):
                late = isinstance(result, TimeoutError)
                cause = "ran out of time" if late else f"raised {type(result).__name__}: {result}"
                score = replace(score, failure=f"{term.function} {cause}", timed_out=late)
                if position == 0:
                    return replace(score, total=self._settings.failure_score)
            elif (read := _read_result(result)) is None:
                return Score(refusal=f"{term.function} returned {result!r:.80}")
            else:
                value, named = read
                score = replace(
                    score,
                    total=score.total + term.weight * value,
                    correct=score.correct if position else named.get("acc", value) >= 1,
                    parts=score.parts | self._logged(term, value, named),
                )
        return score

    def _logged(self, term: RewardTerm, value: float, named: dict[str, float]) -> dict[str, float]:
        if len(self._terms) == 1:
            return named
        return {term.label: value} | {f"{term.label}/{name}": part for name, part in named.items()}


def _attempt(function: RewardFunction, response: str, row: Mapping[str, Any]) -> Any:
    try:
        return function(response, row)
    except Exception as error:
        return error


def _as_number(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:  # numpy's and torch's scalars
        value = value.item()
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def _read_result(result: Any) -> tuple[float, dict[str, float]] | None:
    """A dict's total is its `score` or `reward`, beside which anything may stand; else its sum."""
    if not isinstance(result, Mapping):
        number = _as_number(result)
        return None if number is None else (number, {})
    numbers = {str(k): n for k, value in result.items() if (n := _as_number(value)) is not None}
    if key := next((key for key in TOTAL_KEYS if key in result), None):
        return (numbers.pop(key), numbers) if key in numbers else None
    return (sum(numbers.values()), numbers) if numbers and len(numbers) == len(result) else None


def _exit_with_driver(driver: int) -> None:
    while os.getppid() == driver:
        time.sleep(1)
    os._exit(1)


def serve(descriptor: int) -> None:
    threading.Thread(target=_exit_with_driver, args=[os.getppid()], daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: None)  # the driver still finishes its step
    connection = Connection(descriptor)
    try:
        judge = Judge(connection.recv(), connection)
    except InputError as error:
        connection.send(str(error))
        return
    connection.send(None)
    with suppress(EOFError, BrokenPipeError):
        while True:
            judge.score_all(connection.recv())

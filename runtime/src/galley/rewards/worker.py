"""A process that calls reward functions, so that a stuck call can be killed. It needs no torch."""

import asyncio
import inspect
import math
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any

from galley.errors import InputError
from galley.recipe.schema import Reward, RewardTerm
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
    """Why there is no score. The answer gets 0."""
    timed_out: bool = False
    refusal: str | None = None
    """What the function returned, if it is no score at all. The run stops."""


class Judge:
    def __init__(self, settings: Reward, connection: Connection) -> None:
        self._settings, self._connection = settings, connection
        self._terms = [
            (term, load_reward(term.function, term.arguments)) for term in settings.terms
        ]

    async def score_all(self, items: Sequence[Item]) -> None:
        """A plain function never yields, so its calls come one at a time."""
        room = asyncio.Semaphore(CONCURRENT_CALLS)

        async def report(index: int, response: str, row: Mapping[str, Any]) -> None:
            async with room:
                self._connection.send((index, None))
                self._connection.send((index, await self._score(response, row)))

        await asyncio.gather(*(report(*item) for item in items))

    async def _score(self, response: str, row: Mapping[str, Any]) -> Score:
        total, correct = 0.0, None
        parts: dict[str, float] = {}
        for term, function in self._terms:
            try:
                result = await self._call(function, response, row)
            except TimeoutError:
                return Score(failure=f"{term.function} ran out of time", timed_out=True)
            except Exception as error:
                return Score(failure=f"{term.function} raised {type(error).__name__}: {error}")
            if (read := _read_result(result)) is None:
                return Score(refusal=f"{term.function} returned {result!r:.80}")
            value, named = read
            total += term.weight * value
            correct = named.get("acc", value) >= 1 if correct is None else correct
            parts |= self._logged(term, value, named)
        return Score(total, bool(correct), parts)

    async def _call(self, function: RewardFunction, response: str, row: Mapping[str, Any]) -> Any:
        result = function(response, row)
        if inspect.isawaitable(result):
            return await asyncio.wait_for(result, self._settings.timeout_seconds)
        return result

    def _logged(self, term: RewardTerm, value: float, named: dict[str, float]) -> dict[str, float]:
        if len(self._terms) == 1:
            return named
        return {term.label: value} | {f"{term.label}/{name}": part for name, part in named.items()}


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
    connection = Connection(descriptor)
    try:
        judge = Judge(connection.recv(), connection)
    except InputError as error:
        connection.send(str(error))
        return
    connection.send(None)
    # One loop for the whole run, since a client that a reward keeps is tied to its loop.
    with asyncio.Runner() as runner:
        while True:
            try:
                runner.run(judge.score_all(connection.recv()))
            except (EOFError, BrokenPipeError):
                sys.exit()

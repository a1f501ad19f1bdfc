"""The interface of an engine, which generates on one replica, and what the driver sends it."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from galley.packing.batch import Routes

StopReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    """Says how tokens are drawn, and when a response ends."""

    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    """A temperature of 0 picks the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    """A response also ends with the token that completes one of these strings in its text."""

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1


@dataclass(frozen=True)
class Request:
    """Asks an engine for one sample."""

    id: int
    prompt: tuple[int, ...]
    params: SamplingParams
    seed: int
    group: int
    """Requests with the same group and the same prompt may share that prompt's cache."""
    resumed_tokens: int = 0
    """So many of the prompt's last tokens were drawn for this request before it was preempted."""
    known_routes: int = 0
    """The caller has the routes of so many first tokens, so the output leaves them out."""


@dataclass(frozen=True)
class Output:
    """Holds the tokens that an engine drew for a request."""

    request_id: int
    tokens: NDArray[np.int64]
    log_probs: NDArray[np.float32]
    stop_reason: StopReason | None
    """It is None if the request was preempted."""
    support: NDArray[np.int64] | None = None
    stays: bool = False
    """True if the request was only paused: it keeps its cache, and is reported again in whole."""
    routes: Routes | None = None
    """Has each token's experts under routing replay, without the first `Request.known_routes`."""


@dataclass(frozen=True)
class Changes:
    """Lists the requests that have arrived, and those cancelled, since an engine's last call."""

    new: list[Request]
    cancelled: list[int]
    seconds: float
    """The call returns after the first decode step that ends later than this."""
    steps: float = math.inf
    """It also returns after so many steps."""


class Engine(ABC):
    """Generates with continuous batching, in short calls between which requests come and go."""

    def generate(self, changes: Changes) -> list[Output]:
        """Applies the changes, decodes for a short time, and returns the requests that finished."""
        deadline, finished = time.monotonic() + changes.seconds, []
        if changes.cancelled:
            self._cancel(changes.cancelled)
        if changes.new:
            self._add(changes.new)
        steps = 0
        while self._is_busy():
            finished += self._step()
            steps += 1
            if steps >= changes.steps or time.monotonic() >= deadline:
                break
        return finished

    def pause(self) -> tuple[list[Output], list[int]]:
        """Preempts all requests. Returns the outputs of those that had begun, and the others' ids.

        An asynchronous run may have thousands queued, whose empty outputs would be slow to send.
        """
        outputs = self.preempt()
        queued = [output.request_id for output in outputs if not len(output.tokens)]
        return [output for output in outputs if len(output.tokens)], queued

    @abstractmethod
    def preempt(self) -> list[Output]:
        """Returns each request's tokens so far, and removes every kept prefix.

        It removes the requests too, except any whose output says that it `stays`.
        """

    @abstractmethod
    def _add(self, requests: Sequence[Request]) -> None:
        """Queues requests, which join the batch when it has room."""

    @abstractmethod
    def _cancel(self, request_ids: Sequence[int]) -> None:
        """Removes these requests. Some of them may have finished already."""

    @abstractmethod
    def _is_busy(self) -> bool:
        """Returns True if any request is running or queued."""

    @abstractmethod
    def _step(self) -> list[Output]:
        """Runs one decode step, and returns the requests that it finished."""

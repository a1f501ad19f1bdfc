"""The Sampler interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from galley.packing.batch import Sample


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    """0 picks the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    samples: int
    seed: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Trajectory(Sample):
    request: int
    index: int
    """Among the samples of its request."""
    log_probs: NDArray[np.float32]
    """Of each response token, under the distribution that it was drawn from."""
    stop_reason: Literal["stop", "length"]
    policy_version: int


@dataclass(frozen=True)
class Order:
    """One engine's share of the requests, by their numbers."""

    requests: Mapping[int, Request]
    sampling: SamplingParams
    policy_version: int


def orders_for(
    engines: int, requests: Sequence[Request], sampling: SamplingParams, version: int
) -> list[Order]:
    numbered = list(enumerate(requests))
    return [Order(dict(numbered[first::engines]), sampling, version) for first in range(engines)]


class Sampler(ABC):
    takes_turns: bool
    """With the trainers, for the devices' memory."""

    @abstractmethod
    def generate(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Iterator[Trajectory]:
        """Yields each sample as it finishes. A stop token is part of its response."""

    @abstractmethod
    def load_weights(self, version: int) -> None:
        """Takes the policy trainer's present weights, which trajectories will call `version`."""

    @abstractmethod
    def sleep(self) -> None:
        """Frees its memory, weights included."""

    @abstractmethod
    def wake_weights(self) -> None:
        """Makes room for weights again."""

    def wake_cache(self) -> None:  # noqa: B027 - a sampler may make its cache as it generates
        """Takes the rest of its memory, once the trainer's weights have left."""

"""Defines the interface between a trainer and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self

import torch
from torch import Tensor
from typing_extensions import TypeVar

Target = TypeVar("Target", default=Any)


@dataclass(frozen=True)
class TokenOutputs:
    """Holds the model's outputs at a micro-batch's scored tokens, one sample after another."""

    outputs: Tensor
    """These are log-probabilities or, from a critic, the value of the state before each token."""
    entropy: Tensor
    counts: tuple[int, ...]

    def sums(self, per_token: Tensor) -> Tensor:
        """Returns each sample's sum of a per-token tensor."""
        return torch.stack([part.sum() for part in per_token.split(list(self.counts))])

    def spread(self, per_sample: Tensor) -> Tensor:
        """Repeats each sample's value for each of its tokens."""
        return per_sample.repeat_interleave(self.lengths.long())

    @property
    def lengths(self) -> Tensor:
        return self.outputs.new_tensor(self.counts)


@dataclass(frozen=True)
class Loss(ABC, Generic[Target]):
    """A loss is a sum over samples that is already normalised for the whole update.

    Trainers only add up its parts, so no division into micro-batches or ranks can change it.
    """

    targets: list[Target]
    """Holds one target for each sample."""
    unit: ClassVar[int] = 1
    """This many consecutive samples must share a micro-batch, as the two of a DPO pair do."""

    def select(self, samples: Sequence[int]) -> Self:
        return replace(self, targets=[self.targets[index] for index in samples])

    @abstractmethod
    def __call__(self, outputs: TokenOutputs, /) -> dict[str, Tensor]:
        """Returns named sums. All are reported, and the one named `loss` is differentiated."""


def k3(log_ratio: Tensor) -> Tensor:
    """Estimates KL(p || q) from log q - log p at samples of p. It is never negative."""
    return log_ratio.expm1() - log_ratio

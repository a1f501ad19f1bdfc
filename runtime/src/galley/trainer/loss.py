"""What a trainer needs to know about a loss."""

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
    """The model's outputs at the scored tokens of a micro-batch, sample after sample."""

    outputs: Tensor
    """Log-probabilities; or from a critic, the value of the state before each token."""
    entropy: Tensor
    counts: tuple[int, ...]

    def sums(self, per_token: Tensor) -> Tensor:
        """For each sample."""
        return torch.stack([part.sum() for part in per_token.split(list(self.counts))])

    def spread(self, per_sample: Tensor) -> Tensor:
        """For each token."""
        return per_sample.repeat_interleave(self.lengths.long())

    @property
    def lengths(self) -> Tensor:
        return self.outputs.new_tensor(self.counts)


@dataclass(frozen=True)
class Loss(ABC, Generic[Target]):
    """A sum over samples, normalised beforehand for the whole update.

    Trainers only add its parts up, so no division into micro-batches or ranks can change it.
    """

    targets: list[Target]
    """One for each sample."""
    unit: ClassVar[int] = 1
    """So many neighbouring samples must share a micro-batch."""

    def select(self, samples: Sequence[int]) -> Self:
        return replace(self, targets=[self.targets[index] for index in samples])

    @abstractmethod
    def __call__(self, scores: TokenOutputs) -> dict[str, Tensor]:
        """Named sums. `loss` is differentiated, and all are reported."""

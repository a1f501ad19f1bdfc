"""What a trainer needs to know about a loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """The model's outputs at the scored tokens of a micro-batch, sample after sample."""

    outputs: Tensor
    """Log-probabilities."""
    entropy: Tensor
    counts: tuple[int, ...]


class Loss(Protocol):
    """A sum over samples, normalised beforehand for the whole update.

    Trainers only add its parts up, so no division into micro-batches or ranks can change it.
    """

    def select(self, samples: Sequence[int]) -> Self:
        """The part that belongs to these samples, in this order."""
        ...

    def __call__(self, scores: Scores) -> dict[str, Tensor]:
        """Named sums. `loss` is differentiated, and all are reported."""
        ...

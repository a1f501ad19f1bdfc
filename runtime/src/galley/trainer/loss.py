"""Defines the interface between a trainer and a loss."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from typing_extensions import TypeVar

from galley.errors import InputError
from galley.platform.transfers import upload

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
        repeats = upload(torch.tensor(self.counts, dtype=torch.int64), self.outputs.device)
        return per_sample.repeat_interleave(repeats, output_size=sum(self.counts))

    @property
    def lengths(self) -> Tensor:
        return like_outputs(self.counts, self)


def like_outputs(values: Tensor | Sequence[float], batch: TokenOutputs) -> Tensor:
    """Gives values the outputs' device and dtype, without a host wait."""
    device, dtype = batch.outputs.device, batch.outputs.dtype
    return upload(torch.as_tensor(values, dtype=dtype), device)


@dataclass(frozen=True)
class Loss(ABC, Generic[Target]):
    """A loss is a sum over samples that is already normalised for the whole update.

    Trainers only add up its parts, so no division into micro-batches or ranks can change it.
    """

    targets: list[Target]
    """Holds one target for each sample."""
    unit: ClassVar[int] = 1
    """This many consecutive samples must share a micro-batch, as the two of a DPO pair do."""

    @abstractmethod
    def __call__(self, outputs: TokenOutputs, /) -> dict[str, Tensor]:
        """Returns named sums. All are reported, and the one named `loss` is differentiated."""

    def select(self, samples: Sequence[int]) -> Self:
        """Returns this loss for some of its samples."""
        return _with_targets(self, [self.targets[index] for index in samples])


AnyLoss = TypeVar("AnyLoss", bound=Loss)


def _with_targets(loss: AnyLoss, targets: list[Any]) -> AnyLoss:
    changed = copy.copy(loss)  # a user's subclass may have an __init__ of its own
    object.__setattr__(changed, "targets", targets)
    return changed


def evaluate_loss(loss: Loss, batch: TokenOutputs) -> dict[str, Tensor]:
    """Calls a loss with its targets on the model's device, and returns its checked terms."""

    def to_device(tensor: Tensor) -> Tensor:
        # Floats also take the outputs' dtype, because some devices have no float64.
        dtype = batch.outputs.dtype if tensor.is_floating_point() else None
        return upload(tensor, batch.outputs.device, dtype)

    on_device = _with_targets(loss, tree_map_only(Tensor, to_device, loss.targets))
    return checked_terms(on_device(batch))


def checked_terms(returned: Any) -> dict[str, Tensor]:
    """Returns what a loss returned as named terms, or says what is wrong with it."""
    terms = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    are_scalars = all(isinstance(term, Tensor) and not term.dim() for term in terms.values())
    if not (are_scalars and "loss" in terms and terms["loss"].requires_grad):
        raise InputError(
            "A loss returns a tensor of one number that depends on log_probs, or a dict of "
            f"such tensors with one named 'loss'. This one returned {returned!r:.120}."
        )
    return terms


def k3(log_ratio: Tensor) -> Tensor:
    """Estimates KL(p || q) from log q - log p at samples of p. It is never negative."""
    return log_ratio.expm1() - log_ratio

"""Makes a Loss of a plain function of one sample, which a script or a notebook may define."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from galley.errors import InputError
from galley.pickling import dumps
from galley.trainer.loss import Loss, TokenOutputs, checked_terms

SampleLoss = Callable[[Tensor, Any], Tensor | Mapping[str, Tensor]]
"""Takes one sample's log-probabilities and its target. Returns its loss, or named terms."""


@dataclass(frozen=True)
class FunctionLoss(Loss):
    function: SampleLoss

    def __call__(self, batch: TokenOutputs) -> dict[str, Tensor]:
        sums: dict[str, Any] = {}
        rows = batch.outputs.split(list(batch.counts))
        for log_probs, target in zip(rows, self.targets, strict=True):
            terms = checked_terms(self.function(log_probs, target))
            sums |= {name: sums.get(name, 0) + term for name, term in terms.items()}
        return sums


def as_loss(loss: SampleLoss | Loss, targets: Iterable[Any] | None, samples: int) -> Loss:
    """Returns a Loss with a target for each of the samples, or says why there can be none."""
    if isinstance(loss, Loss):
        if targets is not None:
            raise InputError("A galley.Loss holds its own targets, so pass no others with it.")
    elif callable(loss):
        loss = FunctionLoss([None] * samples if targets is None else list(targets), loss)
    else:
        raise InputError(f"A loss is a function or a galley.Loss, not {loss!r:.80}.")
    if len(loss.targets) != samples:
        raise InputError(f"There are {len(loss.targets)} targets for {samples} samples.")
    if samples % loss.unit:
        raise InputError(f"The loss takes samples {loss.unit} at a time, and there are {samples}.")
    # A rank inside the driver needs no pickle, but it should refuse what a cluster would.
    first_sample = [0] if samples else []
    try:
        dumps(loss.select(first_sample))
    except Exception as error:
        raise InputError(
            f"The loss is sent to the ranks, and it cannot be pickled: {error}. It must not "
            "refer to the session, an open file or the like."
        ) from None
    return loss

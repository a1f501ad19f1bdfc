"""Makes a Loss of a plain function of one sample, which a script or a notebook may define."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from galley.cluster.pickling import dumps
from galley.errors import InputError
from galley.trainer.loss import Loss, TokenOutputs

SampleLoss = Callable[[Tensor, Any], Tensor | Mapping[str, Tensor]]
"""Takes one sample's log-probabilities and its target. Returns its loss, or named terms."""


@dataclass(frozen=True)
class FunctionLoss(Loss):
    function: SampleLoss

    def __call__(self, batch: TokenOutputs) -> dict[str, Tensor]:
        sums: dict[str, Any] = {}
        targets = tree_map_only(Tensor, lambda t: _beside(t, batch.outputs), self.targets)
        for log_probs, target in zip(batch.outputs.split(list(batch.counts)), targets, strict=True):
            returned = self.function(log_probs, target)
            terms = returned if isinstance(returned, Mapping) else {"loss": returned}
            are_scalars = all(isinstance(t, Tensor) and not t.dim() for t in terms.values())
            if not (are_scalars and "loss" in terms and terms["loss"].requires_grad):
                raise InputError(
                    "A loss returns a tensor of one number that depends on log_probs, or a dict of "
                    f"such tensors with one named 'loss'. This one returned {returned!r:.120}."
                )
            sums |= {name: sums.get(name, 0) + term for name, term in terms.items()}
        return sums


def _beside(tensor: Tensor, outputs: Tensor) -> Tensor:
    """Moves a target to the model's device, and out of float64, which some devices lack."""
    return tensor.to(outputs) if tensor.is_floating_point() else tensor.to(outputs.device)


def as_loss(loss: SampleLoss | Loss, targets: Iterable[Any] | None, samples: int) -> Loss:
    """Returns a Loss with a target for each of the samples, or says why there can be none."""
    if isinstance(loss, Loss):
        if targets is not None:
            raise InputError("A galley.Loss holds its own targets, so pass no others with it.")
    elif callable(loss):
        try:
            dumps(loss)  # on one rank too, so that a laptop shows what a cluster would refuse
        except Exception as error:
            raise InputError(
                f"The loss is sent to the ranks, and it cannot be pickled: {error}. It must not "
                "refer to the session, an open file or the like."
            ) from None
        loss = FunctionLoss([None] * samples if targets is None else list(targets), loss)
    else:
        raise InputError(f"A loss is a function or a galley.Loss, not {loss!r:.80}.")
    if len(loss.targets) != samples:
        raise InputError(f"There are {len(loss.targets)} targets for {samples} samples.")
    return loss

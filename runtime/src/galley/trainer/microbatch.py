"""Defines the micro-batch that the driver sends to a rank, and the result that comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from galley.packing.batch import PackedBatch
from galley.packing.routing import RoutingMonitor
from galley.platform.transfers import download
from galley.trainer.loss import Loss, TokenOutputs, evaluate_loss


@dataclass(frozen=True)
class MicrobatchResult:
    """Its tensors stay on the device until a call's last micro-batch has been launched."""

    outputs: dict[int, Tensor] = field(default_factory=dict)
    entropy: Tensor | None = None
    sums: dict[str, Tensor] = field(default_factory=dict)
    expert_loads: dict[int, Tensor] = field(default_factory=dict)
    expert_imbalance: Tensor | None = None
    """Holds each layer's sum of its samples' load-balancing losses."""
    routes: Tensor | None = None
    """Counts the replayed pairs of a token and a layer: those that disagreed, and then all."""

    @classmethod
    def of_routing(cls, routing: RoutingMonitor) -> Self:
        imbalance, counts = list(routing.imbalance.values()), list(routing.disagreements.values())
        return cls(
            expert_loads=routing.loads,
            expert_imbalance=torch.stack(imbalance) if imbalance else None,
            routes=torch.stack(counts).sum(0) if counts else None,
        )

    @classmethod
    def on_host(cls, results: Sequence[Self]) -> list[Self]:
        """Downloads all the results together, so that the host waits only once."""
        held = [{k: v for k, v in vars(result).items() if v is not None} for result in results]
        tensors, layout = tree_flatten(held)
        return [cls(**fields) for fields in tree_unflatten(download(tensors), layout)]


@dataclass(frozen=True)
class Microbatch:
    samples: list[int]
    """Lists the samples' indices. It is empty in a filler that keeps the ranks in step."""
    batch: PackedBatch
    loss: Loss | None
    """With None, the micro-batch is only scored."""
    router_loss_scale: float = 0.0
    whole_vocabulary: bool = False
    """Neither top-k nor top-p cuts the distributions."""

    def evaluate(self, token_outputs: TokenOutputs) -> tuple[Tensor, MicrobatchResult]:
        """Returns the loss to differentiate, and the result to send to the driver."""
        sums = evaluate_loss(self.loss, token_outputs) if self.loss and self.samples else {}
        # They are copied, since they are read only after the call's other losses have run.
        reported = {name: value.detach().clone() for name, value in sums.items()}
        outputs = token_outputs.outputs.detach().split(list(token_outputs.counts))
        by_sample = dict(zip(self.samples, outputs, strict=False))
        result = MicrobatchResult(by_sample, token_outputs.entropy.detach().sum(), reported)
        return sums["loss"] if sums else token_outputs.outputs.sum(), result

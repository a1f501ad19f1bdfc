"""Defines the micro-batch that the driver sends to a rank, and the result that comes back."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from galley.packing.batch import PackedBatch
from galley.packing.routing import RoutingMonitor
from galley.trainer.loss import Loss, TokenOutputs, evaluate_loss


@dataclass(frozen=True)
class MicrobatchResult:
    outputs: dict[int, Tensor] = field(default_factory=dict)
    entropy: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    expert_loads: dict[int, Tensor] = field(default_factory=dict)
    expert_imbalance: float = 0.0
    replayed_routes: float = 0.0
    """Counts the pairs of a token and a layer whose experts were replayed."""
    disagreeing_routes: float = 0.0

    @classmethod
    def of_routing(cls, routing: RoutingMonitor) -> Self:
        loads = {layer: load.cpu() for layer, load in routing.loads.items()}
        counts = list(routing.disagreements.values())
        disagreeing, replayed = torch.stack(counts).sum(0).tolist() if counts else (0, 0)
        return cls(
            expert_loads=loads,
            expert_imbalance=sum(map(float, routing.imbalance.values())),
            replayed_routes=replayed,
            disagreeing_routes=disagreeing,
        )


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
        reported = {name: value.item() for name, value in sums.items()}
        outputs = token_outputs.outputs.detach().cpu().split(list(token_outputs.counts))
        by_sample = dict(zip(self.samples, outputs, strict=False))
        result = MicrobatchResult(by_sample, token_outputs.entropy.sum().item(), reported)
        return sums["loss"] if sums else token_outputs.outputs.sum(), result

"""What the driver sends a rank, and what it hears back."""

from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from galley.packing.batch import PackedBatch
from galley.packing.routing import RoutingMonitor
from galley.trainer.loss import Loss, TokenOutputs


@dataclass(frozen=True)
class MicrobatchResult:
    outputs: dict[int, Tensor] = field(default_factory=dict)
    entropy: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    expert_loads: dict[int, Tensor] = field(default_factory=dict)
    expert_imbalance: float = 0.0

    @classmethod
    def of_routing(cls, routing: RoutingMonitor) -> Self:
        loads = {layer: load.cpu() for layer, load in routing.loads.items()}
        return cls(expert_loads=loads, expert_imbalance=sum(map(float, routing.imbalance.values())))


@dataclass(frozen=True)
class Microbatch:
    samples: list[int]
    """Empty when this only keeps a rank in step with busier ones."""
    batch: PackedBatch
    loss: Loss | None
    """None asks for scores alone."""
    router_loss_scale: float = 0.0

    def evaluate(self, scores: TokenOutputs) -> tuple[Tensor, MicrobatchResult]:
        """The loss to differentiate, and what the driver hears of this micro-batch."""
        sums = self.loss(scores) if self.loss and self.samples else {}
        reported = {name: value.item() for name, value in sums.items()}
        outputs = scores.outputs.detach().cpu().split(list(scores.counts))
        by_sample = dict(zip(self.samples, outputs, strict=False))
        result = MicrobatchResult(by_sample, scores.entropy.sum().item(), reported)
        return sums["loss"] if sums else scores.outputs.sum(), result

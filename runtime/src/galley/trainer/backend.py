"""The part of a trainer that runs on each rank."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from galley.cluster.group import Worker
from galley.model.export import export_model
from galley.model.source import SourceModel
from galley.packing.batch import PackedBatch
from galley.packing.routing import RoutingMonitor
from galley.recipe import schema
from galley.trainer.loss import Loss, Scores


@dataclass(frozen=True)
class TrainerSpec:
    source: SourceModel
    settings: schema.Trainer
    optimizer: schema.Optimizer | None
    """None for a frozen model."""
    temperature: float = 1.0
    router_aux_loss_coef: float = 0.0


@dataclass(frozen=True)
class Microbatch:
    samples: list[int]
    batch: PackedBatch
    loss: Loss | None
    """None asks for scores alone."""
    router_loss_scale: float = 0.0

    def evaluate(self, scores: Scores) -> tuple[Tensor | None, "MicrobatchResult"]:
        """The loss to differentiate, and what the driver hears of this micro-batch."""
        sums = self.loss(scores) if self.loss else {}
        reported = {name: value.item() for name, value in sums.items()}
        outputs = scores.outputs.detach().cpu().split(list(scores.counts))
        by_sample = dict(zip(self.samples, outputs, strict=True))
        return sums.get("loss"), MicrobatchResult(by_sample, scores.entropy.sum().item(), reported)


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


class Backend(ABC):
    def __init__(self, spec: TrainerSpec, worker: Worker) -> None:
        self.spec, self.worker = spec, worker
        self.dtype = worker.platform.compute_dtype(spec.settings.dtype)

    @abstractmethod
    def compute(self, microbatches: list[Microbatch]) -> list[MicrobatchResult]:
        """Scores each micro-batch, and adds the gradient of its loss if it has one."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """Clips, updates and clears the gradient. Returns its norm before clipping."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor under the model's name for it, at the best precision held."""

    @abstractmethod
    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """As `weights`, for the gradient accumulated so far."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path, dtype: torch.dtype | None) -> None:
        export_model(self.spec.source, self.weights(), folder, dtype)

    def collect(self, gradients: bool) -> dict[str, Tensor]:
        stream = self.gradients() if gradients else self.weights()
        return {name: tensor.to("cpu", copy=True) for name, tensor in stream}

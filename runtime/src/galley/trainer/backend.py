"""The part of a trainer that runs on each rank."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from galley.cluster.group import Worker
from galley.model.export import export_model
from galley.model.source import SourceModel
from galley.packing.batch import PackedBatch
from galley.recipe import schema
from galley.trainer.loss import Loss, Scores


@dataclass(frozen=True)
class TrainerSpec:
    source: SourceModel
    settings: schema.Trainer
    optimizer: schema.Optimizer | None
    """None for a frozen model."""
    temperature: float = 1.0


@dataclass(frozen=True)
class Microbatch:
    samples: list[int]
    batch: PackedBatch
    loss: Loss | None
    """None asks for scores alone."""

    def evaluate(self, scores: Scores) -> tuple[Tensor | None, "MicrobatchResult"]:
        """The loss to differentiate, and what the driver hears of this micro-batch."""
        sums = self.loss(scores) if self.loss else {}
        reported = {name: value.item() for name, value in sums.items()}
        outputs = list(scores.outputs.detach().cpu().split(list(scores.counts)))
        entropy = scores.entropy.sum().item()
        return sums.get("loss"), MicrobatchResult(self.samples, outputs, entropy, reported)


@dataclass(frozen=True)
class MicrobatchResult:
    samples: list[int]
    outputs: list[Tensor]
    entropy: float
    sums: dict[str, float]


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

"""The Trainer that algorithms call: samples in, one result a sample out, whatever the backend."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from galley.cluster.group import Remote, Worker, WorkerGroup
from galley.packing.batch import Sample, pack, pad
from galley.packing.microbatches import packed_microbatches, padded_microbatches
from galley.trainer.backend import Backend, Microbatch, TrainerSpec
from galley.trainer.fsdp.backend import FsdpBackend
from galley.trainer.loss import Loss


@dataclass(frozen=True)
class Outcome:
    outputs: list[Tensor]
    """For each sample, the log-probabilities of its scored tokens."""
    entropy: float
    """The mean over scored tokens."""
    sums: dict[str, float]


def _make_backend(spec: TrainerSpec, worker: Worker) -> Backend:
    return FsdpBackend(spec, worker)


class Trainer:
    def __init__(self, workers: WorkerGroup, role: str, spec: TrainerSpec) -> None:
        self.role, self.spec = role, spec
        self.dtype = workers.platform.compute_dtype(spec.settings.dtype)
        self._ranks = Remote(workers, role, partial(_make_backend, spec))

    def score(self, samples: Sequence[Sample]) -> Outcome:
        return self._compute(samples, None)

    def accumulate(self, samples: Sequence[Sample], loss: Loss) -> Outcome:
        """Adds the gradient of `loss`, and returns the scores that the pass gave anyway."""
        return self._compute(samples, loss)

    def step(self, lr: float) -> float:
        """Updates the weights and returns the gradient's norm. No gradient counts as zero."""
        norm = self._ranks.call(Backend.step, lr)[0]
        if not math.isfinite(norm):
            raise FloatingPointError(f"The {self.role}'s gradient is not finite.")
        return norm

    def weights(self) -> dict[str, Tensor]:
        """A copy of the whole model, for checking small ones."""
        return self._ranks.call(Backend.collect, False)[0]

    def gradients(self) -> dict[str, Tensor]:
        return self._ranks.call(Backend.collect, True)[0]

    def save(self, folder: Path) -> None:
        folder.mkdir()
        self._ranks.call(Backend.save, folder.resolve())

    def load(self, folder: Path) -> None:
        self._ranks.call(Backend.load, folder.resolve())

    def export(self, folder: Path, dtype: torch.dtype | None) -> None:
        self._ranks.call(Backend.export, folder.resolve(), dtype)

    def _compute(self, samples: Sequence[Sample], loss: Loss | None) -> Outcome:
        settings = self.spec.settings
        divide, build = (
            (packed_microbatches, pack) if settings.packing else (padded_microbatches, pad)
        )
        microbatches = [
            Microbatch(indices, build([samples[i] for i in indices]), loss and loss.select(indices))
            for indices in divide(samples, settings.tokens_per_microbatch)
        ]
        outputs: dict[int, Tensor] = {}
        sums: dict[str, float] = defaultdict(float)
        entropy = 0.0
        for result in self._ranks.scatter(Backend.compute, [microbatches]):
            outputs.update(zip(result.samples, result.outputs, strict=True))
            entropy += result.entropy
            for name, value in result.sums.items():
                sums[name] += value
        tokens = sum(map(len, outputs.values()))
        return Outcome([outputs[i] for i in range(len(samples))], entropy / max(tokens, 1), sums)

"""The Trainer that algorithms call: samples in, one result a sample out, whatever the backend."""

import math
from collections.abc import Sequence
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
from galley.trainer.outcome import Outcome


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
        layers = self.spec.source.text_config["num_hidden_layers"]
        router_scale = self.spec.router_aux_loss_coef / (max(len(samples), 1) * layers)
        microbatches = [
            Microbatch(
                indices,
                build([samples[i] for i in indices]),
                loss and loss.select(indices),
                router_scale,
            )
            for indices in divide(samples, settings.tokens_per_microbatch)
        ]
        return Outcome.gather(self._ranks.scatter(Backend.compute, [microbatches]))

"""The sampler's own copy of a model whose trainer is divided among ranks."""

import torch

from galley.cluster.worker import Worker
from galley.model.causal import CausalModel
from galley.model.joined import join_projections
from galley.model.source import SourceModel
from galley.trainer.backend import Backend
from galley.trainer.offloading import Offloader


def unfilled_model(source: SourceModel, dtype: torch.dtype, worker: Worker) -> CausalModel:
    """Returns a model for sampling on the worker's device, whose weights a sync must fill."""
    model = CausalModel(source, worker.platform, dtype)
    model.cast_parameters(dtype)
    model.materialize(worker.device)
    join_projections(model, worker.platform)
    return model


class ModelCopy:
    """Holds the whole model on one rank. It starts asleep, and has memory only while awake."""

    def __init__(self, role: str, worker: Worker) -> None:
        self._trainer: Backend = worker.objects[role]
        self._platform, self._offloader = worker.platform, Offloader()
        self.model = unfilled_model(self._trainer.spec.source, self._trainer.dtype, worker)
        self.sleep()

    def sleep(self) -> None:
        self._offloader.offload(self.model.parameters(), keep=False)
        self._platform.release_memory()

    def wake(self) -> None:
        self._offloader.onload()

    def load_weights(self) -> None:
        waiting = dict(self.model.named_parameters())
        for name, tensor in self._trainer.weights(masters=False):
            waiting.pop(name).detach().copy_(tensor)
        if waiting:
            raise RuntimeError(f"The trainer did not send {sorted(waiting)}")

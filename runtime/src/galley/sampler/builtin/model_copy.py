"""The sampler's own copy of a model whose trainer is divided among ranks."""

from galley.cluster.worker import Worker
from galley.model.causal import CausalModel
from galley.model.joined import join_projections
from galley.trainer.backend import Backend
from galley.trainer.offloading import Offloader


class ModelCopy:
    """Holds the whole model on one rank. It starts asleep, and has memory only while awake."""

    def __init__(self, role: str, worker: Worker) -> None:
        self._trainer: Backend = worker.objects[role]
        self._platform, self._offloader = worker.platform, Offloader()
        self.model = CausalModel(self._trainer.spec.source, worker.platform, self._trainer.dtype)
        self.model.cast_parameters(self._trainer.dtype)
        self.model.materialize(worker.device)
        join_projections(self.model, worker.platform)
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

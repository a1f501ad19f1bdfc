"""The sampler's own copy of a model whose trainer is divided among ranks."""

from torch import Tensor

from galley.cluster.worker import Worker
from galley.model.causal import CausalModel
from galley.model.joined import join_projections
from galley.trainer.backend import Backend
from galley.trainer.offloading import Offloader
from galley.trainer.spec import TrainerSpec


def sampling_model(spec: TrainerSpec, worker: Worker) -> tuple[CausalModel, dict[str, Tensor]]:
    """Returns a model on the worker's device, and those of its tensors that a sync must fill.

    Under LoRA these are the adapter's, and the rest is read from the model's files here.
    """
    dtype = worker.platform.compute_dtype(spec.settings.dtype)
    model = CausalModel(spec.source, worker.platform, dtype, spec.adapter)
    model.cast_parameters(dtype)
    model.materialize(worker.device)
    join_projections(model, worker.platform)
    synced = {name: parameter.detach() for name, parameter in model.tensors().items()}
    for name, values in spec.source.read_all() if spec.adapter else ():
        synced.pop(name).copy_(values)
    return model, synced


class ModelCopy:
    """Holds the whole model on one rank. It starts asleep, and has memory only while awake."""

    def __init__(self, role: str, worker: Worker) -> None:
        self._trainer: Backend = worker.objects[role]
        self._platform, self._offloader = worker.platform, Offloader(frozen=True)
        self.model, self._synced = sampling_model(self._trainer.spec, worker)
        self.sleep()

    def sleep(self) -> None:
        has_base = self._trainer.spec.adapter is not None  # no sync would bring it back
        self._offloader.offload(self.model.parameters(), keep=has_base)
        self._platform.release_memory()

    def wake(self) -> None:
        self._offloader.onload()

    def load_weights(self) -> None:
        waiting = dict(self._synced)
        for name, tensor in self._trainer.weights(masters=False):
            waiting.pop(name).copy_(tensor)
        if waiting:
            raise RuntimeError(f"The trainer did not send {sorted(waiting)}")

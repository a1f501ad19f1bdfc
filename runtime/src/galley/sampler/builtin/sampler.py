"""The driver's side of the built-in sampler."""

from functools import partial

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.cluster.worker import Worker
from galley.sampler.base import Sampler
from galley.sampler.builtin.engine import BuiltinEngine
from galley.sampler.builtin.model_copy import ModelCopy
from galley.trainer.trainer import Trainer

MODEL_COPY = "sampler_model"


class BuiltinSampler(Sampler):
    """Samples from the trainer's own model where that is whole, else from a copy on each rank."""

    def __init__(self, workers: WorkerGroup, policy: Trainer, cache_gib: float) -> None:
        if workers.distributed:
            self._copies = RemoteObject(workers, MODEL_COPY, partial(ModelCopy, policy.role))
        holder = MODEL_COPY if workers.distributed else policy.role
        prefill_tokens = policy.spec.settings.tokens_per_microbatch
        make = partial(_make_engine, holder, int(cache_gib * 2**30), prefill_tokens)
        super().__init__(RemoteObject(workers, "sampler", make), shares_devices=workers.distributed)

    def _load_weights(self) -> None:
        if self.shares_devices:
            self._copies.call(ModelCopy.load_weights)

    def _free_memory(self) -> None:
        self._copies.call(ModelCopy.sleep)

    def _allocate_weights(self) -> None:
        self._copies.call(ModelCopy.wake)


def _make_engine(
    holder: str, cache_bytes: int, prefill_tokens: int, worker: Worker
) -> BuiltinEngine:
    return BuiltinEngine(worker.objects[holder].model, worker.platform, cache_bytes, prefill_tokens)

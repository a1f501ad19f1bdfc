"""The driver's side of the built-in sampler."""

from functools import partial

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.cluster.worker import Worker
from galley.recipe import schema
from galley.sampler.base import Sampler
from galley.sampler.builtin.engine import BuiltinEngine
from galley.sampler.builtin.model_copy import ModelCopy
from galley.trainer.trainer import Trainer

MODEL_COPY = "sampler_model"


class BuiltinSampler(Sampler):
    """Samples from the trainer's own model where that is whole, else from a copy on each rank."""

    def __init__(
        self, workers: WorkerGroup, policy: Trainer, cache_gib: float, *, is_resident: bool = False
    ) -> None:
        """A resident sampler keeps its weights, cache and graphs while the trainers work."""
        self._is_resident = is_resident
        if workers.distributed:
            self._copies = RemoteObject(workers, MODEL_COPY, partial(ModelCopy, policy.role))
            if is_resident:
                self._copies.call(ModelCopy.wake)
        holder = MODEL_COPY if workers.distributed else policy.role
        make = partial(
            _make_engine, holder, int(cache_gib * 2**30), is_resident, policy.spec.settings
        )
        super().__init__(RemoteObject(workers, "sampler", make), shares_devices=workers.distributed)

    def _load_weights(self) -> None:
        if self.shares_devices:
            self._copies.call(ModelCopy.load_weights)

    def _free_memory(self) -> None:
        if not self._is_resident:
            self._copies.call(ModelCopy.sleep)

    def _allocate_weights(self) -> None:
        if not self._is_resident:
            self._copies.call(ModelCopy.wake)


def _make_engine(
    holder: str, cache_bytes: int, is_resident: bool, settings: schema.Trainer, worker: Worker
) -> BuiltinEngine:
    model, tokens = worker.objects[holder].model, settings.tokens_per_microbatch
    replays = settings.routing_replay
    return BuiltinEngine(
        model,
        worker.platform,
        cache_bytes,
        tokens,
        reports_routes=replays,
        is_resident=is_resident,
    )

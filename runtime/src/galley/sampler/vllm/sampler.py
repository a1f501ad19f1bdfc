"""The driver's side of the vLLM sampler."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.family import Quirk
from galley.recipe.rollout import Rollout
from galley.sampler.replicas import ReplicaSampler
from galley.sampler.vllm.engine import VllmEngine
from galley.trainer.trainer import Trainer


class VllmSampler(ReplicaSampler):
    """Samples from vLLM replicas, which share the trainer's devices or have their own."""

    def __init__(
        self,
        workers: WorkerGroup,
        policy: Trainer,
        arguments: Mapping[str, Any],
        quirks: Sequence[Quirk],
        settings: Rollout,
    ) -> None:
        seeded, keeps_cache = settings.per_sample_seeds, settings.keep_stale_cache
        start = partial(VllmEngine, arguments, quirks, seeded, keeps_cache)
        engines = RemoteObject(WorkerGroup(workers.pool, "replica"), "sampler", start)
        colocated = settings.placement == "colocated"
        super().__init__(
            workers, policy, engines, tp=settings.tp, colocated=colocated, as_stored=True
        )

    def _free_memory(self) -> None:
        self._engines.call(VllmEngine.sleep)

    def _allocate_weights(self) -> None:
        self._engines.call(VllmEngine.wake, "weights")

    def _allocate_cache(self) -> None:
        self._engines.call(VllmEngine.wake, "kv_cache")

"""The driver's side of the vLLM sampler. Of the weights, it sees only names and checksums."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.family import Quirk
from galley.plan.memory import SYNC_BUCKET_BYTES
from galley.sampler.base import Sampler
from galley.sampler.vllm.engine import VllmEngine
from galley.sampler.vllm.sender import Sender
from galley.trainer.trainer import Trainer
from galley.weights.buckets import Bucket


class VllmSampler(Sampler):
    """Samples from vLLM replicas, which share the trainer's devices or have their own."""

    def __init__(
        self,
        workers: WorkerGroup,
        policy: Trainer,
        arguments: Mapping[str, Any],
        quirks: Sequence[Quirk],
        *,
        colocated: bool,
        per_sample_seeds: bool,
    ) -> None:
        source, replicas = policy.spec.source, WorkerGroup(workers.pool, "replica")
        self._names = [p.stored_name for name in source.tensors for p in source.pieces(name)]
        self._pool, self._tp = workers.pool, arguments["tensor_parallel_size"]
        start = partial(VllmEngine, arguments, quirks, per_sample_seeds)
        self._engines = RemoteObject(replicas, "sampler", start)
        self._senders = RemoteObject(workers, "sync", partial(Sender, policy.role))
        if colocated:
            self._engines.call(VllmEngine.connect, None)
            self._free_memory()
        else:
            members = 1 + replicas.size * self._tp
            self._wait_for_all(
                self._senders.scatter(Sender.connect, {0: members}),
                self._engines.submit(VllmEngine.connect, members),
            )
        super().__init__(self._engines, shares_devices=colocated)

    def load_weights(self, version: int) -> None:
        if version != self._version:
            super().load_weights(version)

    def _load_weights(self) -> None:
        self._engines.call(VllmEngine.begin_sync)
        self._senders.call(Sender.begin, SYNC_BUCKET_BYTES)
        while manifest := (filled := self._senders.call(Sender.fill, self.shares_devices))[0][0]:
            handles = [handle for _, handle in filled if handle]  # rank n is on device n
            buckets = {
                number: Bucket(manifest, handles[number * self._tp :][: self._tp])
                for number in range(self._engines.workers.size)
            }
            calls = [self._engines.scatter(VllmEngine.receive, buckets)]
            if not self.shares_devices:
                calls.append(self._senders.scatter(Sender.broadcast, {0: None}))
            self._wait_for_all(*calls)
        self._engines.call(VllmEngine.finish_sync, self._names)

    def _free_memory(self) -> None:
        self._engines.call(VllmEngine.sleep)

    def _allocate_weights(self) -> None:
        self._engines.call(VllmEngine.wake, "weights")

    def _allocate_cache(self) -> None:
        self._engines.call(VllmEngine.wake, "kv_cache")

    def _wait_for_all(self, *calls: Future[Any]) -> None:
        for call in self._pool.as_completed(calls):
            call.result()

"""The built-in engine on a device of its own, under `rollout.placement=split`."""

from collections.abc import Sequence

import torch

from galley.cluster.worker import Worker
from galley.sampler.builtin.engine import BuiltinEngine
from galley.sampler.builtin.model_copy import sampling_model
from galley.sampler.replicas import ReplicaEngine
from galley.trainer.spec import TrainerSpec
from galley.weights.broadcast import BroadcastGroup, BroadcastPlan
from galley.weights.buckets import Bucket


class BuiltinReplica(BuiltinEngine, ReplicaEngine):
    def __init__(self, spec: TrainerSpec, cache_bytes: int, worker: Worker) -> None:
        model, self._parameters = sampling_model(spec, worker)
        tokens, replays = spec.settings.tokens_per_microbatch, spec.settings.routing_replay
        super().__init__(model, worker.platform, cache_bytes, tokens, reports_routes=replays)
        self._worker = worker
        self._received: set[str] = set()

    def connect(self, broadcast_members: int | None) -> None:
        worker = self._worker
        assert worker.rendezvous is not None
        assert broadcast_members is not None
        plan = BroadcastPlan(worker.rendezvous, broadcast_members, 1 + worker.rank)
        self._group = BroadcastGroup(worker.platform, plan)

    def begin_sync(self) -> None:
        self._received = set()

    def receive(self, bucket: Bucket) -> None:
        buffer = torch.empty(bucket.manifest.size, dtype=torch.uint8, device=self._worker.device)
        self._group.broadcast(buffer)
        for name, tensor in bucket.manifest.unpack(buffer):
            self._parameters[name].copy_(tensor)
            self._received.add(name)

    def finish_sync(self, expected: Sequence[str]) -> list[str]:
        return sorted({*expected, *self._parameters} - self._received)

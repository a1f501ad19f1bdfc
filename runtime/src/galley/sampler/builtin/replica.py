"""The built-in engine on a device of its own, under `rollout.placement=split`."""

from collections.abc import Sequence

from galley.cluster.worker import Worker
from galley.sampler.builtin.engine import BuiltinEngine
from galley.sampler.builtin.model_copy import boxes_of, load_bucket, sampling_model
from galley.sampler.replicas import ReplicaEngine, SyncReceipt
from galley.trainer.spec import TrainerSpec
from galley.weights.blocks import Boxes
from galley.weights.link import Inbox, SyncLink


class BuiltinReplica(BuiltinEngine, ReplicaEngine):
    def __init__(
        self, spec: TrainerSpec, cache_bytes: int, is_resident: bool, worker: Worker
    ) -> None:
        model, self._parameters = sampling_model(spec, worker)
        tokens, replays = spec.settings.tokens_per_microbatch, spec.settings.routing_replay
        super().__init__(
            model,
            worker.platform,
            cache_bytes,
            tokens,
            reports_routes=replays,
            is_resident=is_resident,
        )
        self._worker = worker

    def wanted(self) -> list[Boxes]:
        return [boxes_of(self._parameters)]

    def connect(self, link: SyncLink) -> None:
        self._inbox = Inbox(link, self._worker.rank, self._worker.platform, self._worker.device)

    def receive(self, handles: Sequence[bytes] | None) -> None:
        for bucket in self._inbox.receive(None):
            load_bucket(self._parameters, self._inbox.exchange, bucket)

    def finish_sync(self) -> list[SyncReceipt]:
        return [SyncReceipt(self._inbox.finish())]

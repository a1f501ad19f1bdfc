"""Samples from replicas in processes of their own, and sends them the trainer's weights."""

from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.cluster.process_pool import SHUTDOWN_SECONDS
from galley.cluster.worker import Worker
from galley.errors import InputError, RunError
from galley.plan.memory import SYNC_BUCKET_BYTES
from galley.sampler.base import Sampler
from galley.sampler.engine import Engine
from galley.sampler.sender import Sender
from galley.trainer.trainer import Trainer
from galley.weights.buckets import Bucket


class ReplicaEngine(Engine):
    """An engine that takes its weights in buckets."""

    @abstractmethod
    def connect(self, broadcast_members: int | None) -> None:
        """Prepares for weight syncs: by broadcast among so many members, or by shared memory."""

    @abstractmethod
    def begin_sync(self) -> None: ...

    @abstractmethod
    def receive(self, bucket: Bucket) -> None: ...

    @abstractmethod
    def finish_sync(self, expected: Sequence[str]) -> list[str]:
        """Returns those of these tensors that have not come, and any that the model still lacks."""


class ReplicaSampler(Sampler):
    """The driver's side of the replicas. Of the weights, it sees only names and checksums."""

    def __init__(
        self,
        workers: WorkerGroup,
        policy: Trainer,
        engines: RemoteObject[Any],
        *,
        tp: int = 1,
        colocated: bool = False,
        as_stored: bool = False,
    ) -> None:
        """With `as_stored`, the engines get the whole model, as a checkpoint names and divides it.

        Otherwise they get the tensors that train.
        """
        source, self.takes_merged_weights = policy.spec.source, as_stored
        stored = (piece.stored_name for name in source.tensors for piece in source.pieces(name))
        self._names = list(stored if as_stored else policy.spec.trained)
        self._pool, self._engines, self._tp = workers.pool, engines, tp
        self._senders = RemoteObject(workers, "sync", partial(Sender, policy.role, as_stored))
        if colocated:
            engines.call(ReplicaEngine.connect, None)
            self._free_memory()
        else:
            members = 1 + engines.workers.size * tp
            self._wait_for_all(
                self._senders.scatter(Sender.connect, {0: members}),
                engines.submit(ReplicaEngine.connect, members),
            )
        super().__init__(engines, shares_devices=colocated)

    def load_weights(self, version: int) -> None:
        if version != self._version:
            super().load_weights(version)

    def close(self) -> None:
        super().close()
        if not self.shares_devices:  # a replica that is in mid-call would be killed, not closed
            with suppress(InputError, RunError):
                wait([self._engines.workers.submit("closing", _do_nothing)], SHUTDOWN_SECONDS)

    def _load_weights(self) -> None:
        self._engines.call(ReplicaEngine.begin_sync)
        self._senders.call(Sender.begin, SYNC_BUCKET_BYTES)
        while manifest := (filled := self._senders.call(Sender.fill, self.shares_devices))[0][0]:
            handles = [handle for _, handle in filled if handle]  # rank n is on device n
            buckets = {
                number: Bucket(manifest, handles[number * self._tp :][: self._tp])
                for number in range(self._engines.workers.size)
            }
            calls = [self._engines.scatter(ReplicaEngine.receive, buckets)]
            if not self.shares_devices:
                calls.append(self._senders.scatter(Sender.broadcast, {0: None}))
            self._wait_for_all(*calls)
        if missing := max(self._engines.call(ReplicaEngine.finish_sync, self._names), key=len):
            raise RunError(f"The weight sync left out {len(missing)}: {', '.join(missing[:5])}")

    def _wait_for_all(self, *calls: Future[Any]) -> None:
        for call in self._pool.as_completed(calls):
            call.result()


def _do_nothing(worker: Worker) -> None:
    pass

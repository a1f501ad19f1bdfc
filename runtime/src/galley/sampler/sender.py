"""The trainer's end of a weight sync, on each rank. It imports no vLLM."""

from collections.abc import Iterator

from torch import Tensor

from galley.cluster.worker import Worker
from galley.trainer.backend import Backend
from galley.weights.broadcast import BroadcastGroup, BroadcastPlan
from galley.weights.buckets import Manifest, Named, in_buckets
from galley.weights.export import split_into


class Sender:
    def __init__(self, role: str, as_stored: bool, worker: Worker) -> None:
        self._trainer: Backend = worker.objects[role]
        self._worker, self._as_stored = worker, as_stored
        self._buckets: Iterator[tuple[Manifest, Tensor]] = iter(())
        self._buffer: Tensor | None = None

    def connect(self, members: int) -> None:
        assert self._worker.rendezvous is not None
        self._group = BroadcastGroup(
            self._worker.platform, BroadcastPlan(self._worker.rendezvous, members, 0)
        )

    def begin(self, bucket_bytes: int) -> None:
        allocating = self._worker.platform.shareable_memory
        self._buckets = in_buckets(self._tensors(), bucket_bytes, allocating)

    def fill(self, share: bool) -> tuple[Manifest | None, bytes | None]:
        """Gathers the next bucket. With `share`, gives a handle for a process on this device."""
        self._buffer = None
        manifest, self._buffer = next(self._buckets, (None, None))
        if self._buffer is None:
            self._worker.platform.release_memory()
            return None, None
        handle = self._worker.platform.share(self._buffer) if share else None
        return manifest if self._worker.rank == 0 else None, handle

    def broadcast(self, _: None) -> None:
        assert self._buffer is not None
        self._group.broadcast(self._buffer)

    def _tensors(self) -> Iterator[Named]:
        if not self._as_stored:
            yield from self._trainer.weights(masters=False)
            return
        for name, tensor in self._trainer.merged_weights():
            yield from split_into(self._trainer.spec.source.pieces(name), tensor)

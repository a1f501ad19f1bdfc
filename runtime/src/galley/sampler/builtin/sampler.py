"""The driver's side of the built-in sampler."""

from collections.abc import Iterator, Sequence
from functools import partial

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.cluster.worker import Worker
from galley.sampler.base import Request, Sampler, SamplingParams, Trajectory, orders_for
from galley.sampler.builtin.engine import Engine
from galley.sampler.builtin.replica import Replica
from galley.trainer.trainer import Trainer


class BuiltinSampler(Sampler):
    """Samples from the trainer's own model where that is whole, else from a copy on each rank."""

    def __init__(self, workers: WorkerGroup, policy: Trainer, cache_gib: float) -> None:
        self.takes_turns = workers.distributed
        self._replicas = None
        if self.takes_turns:
            self._replicas = RemoteObject(workers, "replica", partial(Replica, policy.role))
        holder = "replica" if self.takes_turns else policy.role
        prefill_tokens = policy.spec.settings.tokens_per_microbatch
        make = partial(_make_engine, holder, int(cache_gib * 2**30), prefill_tokens)
        self._engines = RemoteObject(workers, "sampler", make)
        self._ranks, self._version = workers.size, 0

    def generate(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Iterator[Trajectory]:
        orders = orders_for(self._ranks, requests, sampling, self._version)
        shares = self._engines.scatter(Engine.generate_all, dict(enumerate(orders)))
        return (t for share in self._engines.workers.pool.wait(shares) for t in share)

    def load_weights(self, version: int) -> None:
        if self._replicas:
            self._replicas.call(Replica.load_weights)
        self._version = version

    def sleep(self) -> None:
        if self._replicas:
            self._replicas.call(Replica.sleep)

    def wake_weights(self) -> None:
        if self._replicas:
            self._replicas.call(Replica.wake)


def _make_engine(holder: str, cache_bytes: int, prefill_tokens: int, worker: Worker) -> Engine:
    return Engine(worker.objects[holder].model, worker.platform, cache_bytes, prefill_tokens)

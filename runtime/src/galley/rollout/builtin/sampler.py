"""The driver's side of the built-in sampler."""

from collections.abc import Iterator, Sequence
from functools import partial

from galley.cluster.group import Remote, Worker, WorkerGroup
from galley.rollout.builtin.engine import Engine, Order
from galley.rollout.builtin.replica import Replica
from galley.rollout.sampler import Request, Sampler, Sampling, Trajectory
from galley.trainer.driver import Trainer


class BuiltinSampler(Sampler):
    """Samples from the trainer's own model where that is whole, else from a copy on each rank."""

    def __init__(self, workers: WorkerGroup, policy: Trainer, cache_gib: float) -> None:
        self.shares_weights = not workers.distributed
        self._replicas = None
        if not self.shares_weights:
            self._replicas = Remote(workers, "replica", partial(Replica, policy.role))
        holder = policy.role if self.shares_weights else "replica"
        prefill_tokens = policy.spec.settings.tokens_per_microbatch
        make = partial(_make_engine, holder, int(cache_gib * 2**30), prefill_tokens)
        self._engines = Remote(workers, "sampler", make)
        self._ranks, self._version = workers.size, 0

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Trajectory]:
        numbered = list(enumerate(requests))
        shares = (dict(numbered[rank :: self._ranks]) for rank in range(self._ranks))
        orders = [Order(share, sampling, self._version) for share in shares]
        return self._engines.scatter(Engine.generate, orders)

    def load_weights(self, version: int) -> None:
        if self._replicas:
            self._replicas.call(Replica.load_weights)
        self._version = version

    def sleep(self) -> None:
        if self._replicas:
            self._replicas.call(Replica.sleep)

    def wake(self) -> None:
        if self._replicas:
            self._replicas.call(Replica.wake)


def _make_engine(holder: str, cache_bytes: int, prefill_tokens: int, worker: Worker) -> Engine:
    return Engine(worker.residents[holder].model, worker.platform, cache_bytes, prefill_tokens)

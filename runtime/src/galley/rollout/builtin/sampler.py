"""The driver's side of the built-in sampler."""

from collections.abc import Iterator, Sequence
from functools import partial

from galley.cluster.group import Remote, Worker, WorkerGroup
from galley.rollout.builtin.engine import Engine, Order
from galley.rollout.sampler import Request, Sampler, Sampling, Trajectory
from galley.trainer.driver import Trainer


class BuiltinSampler(Sampler):
    """Samples from the trainer's own model, so there is nothing to copy."""

    def __init__(self, workers: WorkerGroup, policy: Trainer, cache_gib: float) -> None:
        prefill_tokens = policy.spec.settings.tokens_per_microbatch
        make = partial(_make_engine, policy.role, int(cache_gib * 2**30), prefill_tokens)
        self._engines = Remote(workers, "sampler", make)
        self._version = 0

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Trajectory]:
        order = Order(dict(enumerate(requests)), sampling, self._version)
        return self._engines.scatter(Engine.generate, [order])

    def load_weights(self, version: int) -> None:
        self._version = version


def _make_engine(role: str, cache_bytes: int, prefill_tokens: int, worker: Worker) -> Engine:
    return Engine(worker.residents[role].model, worker.platform, cache_bytes, prefill_tokens)

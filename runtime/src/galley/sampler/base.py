"""The sampler as its callers see it: a server that takes requests at any time."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from galley.activities import Activities
from galley.cluster.event_loop import EventLoop
from galley.cluster.group import RemoteObject
from galley.errors import InputError
from galley.packing.batch import Routes, Sample
from galley.sampler.engine import Output, Request, SamplingParams, StopReason
from galley.sampler.router import RequestGroup, Router
from galley.seeds import derive_seed

__all__ = ["RequestGroup", "Sampler", "SamplingParams", "Trajectory"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Trajectory(Sample):
    """Holds a prompt and its sampled response. A stop token is part of the response."""

    log_probs: NDArray[np.float32]
    """Each response token has its log-probability under the distribution that it was drawn from."""
    stop_reason: StopReason
    policy_versions: NDArray[np.int64]
    """Each response token has the version of the weights that drew it."""


class Work(NamedTuple):
    """Counts how long the sampler has been busy, and how many tokens it has drawn."""

    busy_seconds: float
    """The time for which a replica had requests to run, on average."""
    tokens: int


class Sampler(ABC):
    """Serves samples from replicas of the policy.

    `sample` runs on `loop`. The other methods block, and are for the driver's main thread.
    A sampler starts without weights, and asleep if it shares devices. To serve, it needs
    `wake_weights`, `load_weights` and `wake_cache`, in that order; until then, requests wait.
    """

    takes_merged_weights = False
    """True if a sync sends the whole model even under LoRA, and not only what trains."""

    def __init__(self, engines: RemoteObject[Any], *, shares_devices: bool) -> None:
        self.shares_devices = shares_devices
        """True if the sampler and the trainers must take turns with the devices' memory."""
        self.loop, self.activities = EventLoop(), Activities()
        self._pool, self._router = engines.workers.pool, Router(engines, self.activities)
        self._replicas = engines.workers.size
        self._version: int | None = None
        self._is_asleep = shares_devices
        self.loop.start(self._router.pumps())

    async def sample(
        self,
        tokens: Sequence[int],
        params: SamplingParams,
        *,
        seed: int,
        group: RequestGroup | None = None,
        episode: Hashable = None,
        replica: int | None = None,
        routes: Routes | None = None,
    ) -> Trajectory:
        """Samples one response to `tokens`. Cancelling the coroutine frees its place in the batch.

        The requests of one `group` go to one replica. A replica computes a common prefix once, and
        keeps it until the sampler sleeps or takes new weights. A request that names its `replica`
        goes ahead of those that wait for that replica to wake. `routes` are those of the first
        tokens, from an earlier turn. They stand, even if the replica computes those tokens again.
        """
        prompt, router = tuple(tokens), self._router
        if not prompt or params.max_new_tokens < 1:
            raise InputError("A request needs a prompt, and max_new_tokens of at least 1.")
        with router.route(group or RequestGroup(), replica) as route:
            known = 0 if routes is None else len(routes)
            request = Request(next(router.ids), prompt, params, seed, route.id, known_routes=known)
            parts = [await router.send(request, route, episode, first=replica is not None)]
            while (stop_reason := parts[-1][0].stop_reason) is None:
                request = _continuation(request, parts[-1][0])
                parts.append(await router.send(request, route, episode))
        response = np.concatenate([output.tokens for output, _ in parts])
        supports = [output.support for output, _ in parts if output.support is not None]
        all_routes = [r for r in (routes, *(out.routes for out, _ in parts)) if r is not None]
        return Trajectory(
            prompt=prompt,
            response=response,
            loss_mask=np.ones(len(response), dtype=bool),
            support=np.concatenate(supports) if supports else None,
            routes=np.concatenate(all_routes) if all_routes else None,
            log_probs=np.concatenate([output.log_probs for output, _ in parts]),
            stop_reason=stop_reason,
            policy_versions=np.concatenate([versions for _, versions in parts]),
        )

    def sample_everywhere(
        self, tokens: Sequence[int], params: SamplingParams, seeds: Sequence[int]
    ) -> list[Future[Trajectory]]:
        """Starts a sample for each seed on every replica."""
        groups = [RequestGroup() for _ in range(self._replicas)]
        return self.loop.start(
            self.sample(tokens, params, seed=derive_seed(seed, n), group=group, replica=n)
            for n, group in enumerate(groups)
            for seed in seeds
        )

    @property
    def work(self) -> Work:
        """What the sampler has done since it started."""
        return Work(self._router.busy_seconds, self._router.drawn_tokens)

    @contextmanager
    def lockstep(
        self, episode: Hashable, group: RequestGroup, stall_seconds: float
    ) -> Iterator[None]:
        """Has a group's replica wait for each next request of an episode, which `sample` names.

        Batches then do not depend on timing, unless the replica stalls for `stall_seconds` in all.
        """
        with (
            self._router.route(group) as route,
            route.replica.lockstep.expecting(episode, stall_seconds),
        ):
            yield

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams,
        samples: int = 1,
        seeds: Sequence[int] | None = None,
    ) -> list[Trajectory]:
        """Samples a group for each prompt, waits, and returns one group after another.

        `seeds` has one seed for each prompt. By default it is the prompt's place in the list.
        """
        seeds = range(len(prompts)) if seeds is None else seeds
        groups = [
            (RequestGroup(), prompt, seed) for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        futures = self.loop.start(
            self.sample(prompt, params, seed=derive_seed(seed, index), group=group)
            for group, prompt, seed in groups
            for index in range(samples)
        )
        return [self._pool.wait(future) for future in futures]

    def load_weights(self, version: int) -> None:
        """Takes the policy trainer's present weights, which trajectories will call `version`.

        Open requests go on from their tokens so far. The new weights compute their cache again,
        unless the engine was told to keep it.
        """
        self._wait(self._router.pause())
        self._version = None
        self._load_weights()
        self._version = version
        self._resume_if_ready()

    def sleep(self) -> None:
        """Pauses the open requests. If it shares devices, it frees its cache and its weights."""
        self._wait(self._router.pause())
        self._is_asleep = True
        if self.shares_devices:
            self._version = None
            with self.activities.doing("offload"):
                self._free_memory()

    def wake_weights(self) -> None:
        """Allocates memory for the weights again, which `load_weights` then fills."""
        if self.shares_devices:
            self._allocate_weights()

    def wake_cache(self) -> None:
        """Takes the rest of its memory, once the trainer's weights have left, and serves again."""
        if self.shares_devices:
            self._allocate_cache()
        self._is_asleep = False
        self._resume_if_ready()

    def close(self) -> None:
        """Cancels the open requests, and closes `loop`."""
        self.loop.close()

    @abstractmethod
    def _load_weights(self) -> None:
        """Copies the policy trainer's weights to every replica."""

    # Only a sampler that shares devices needs the next three.
    def _free_memory(self) -> None:  # noqa: B027
        """Frees every replica's weights and cache."""

    def _allocate_weights(self) -> None:  # noqa: B027
        """Allocates every replica's weights, without filling them."""

    def _allocate_cache(self) -> None:  # noqa: B027
        """Allocates every replica's cache, unless the engine does so as requests arrive."""

    def _resume_if_ready(self) -> None:
        if self._version is not None and not self._is_asleep:
            self._wait(self._router.resume(self._version))

    def _wait(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._pool.wait(*self.loop.start([coroutine]))


def _continuation(request: Request, preempted: Output) -> Request:
    """Returns the request for the rest of a preempted response."""
    drawn = len(preempted.tokens)
    return replace(
        request,
        prompt=request.prompt + tuple(preempted.tokens.tolist()),
        params=replace(request.params, max_new_tokens=request.params.max_new_tokens - drawn),
        resumed_tokens=request.resumed_tokens + drawn,
        known_routes=request.known_routes
        + len(() if preempted.routes is None else preempted.routes),
    )

"""Starts the sampler that a recipe asks for."""

from collections.abc import Sequence
from functools import partial

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.family import Quirk
from galley.recipe import Recipe
from galley.sampler.base import Sampler
from galley.sampler.builtin.replica import BuiltinReplica
from galley.sampler.builtin.sampler import BuiltinSampler
from galley.sampler.replicas import ReplicaSampler
from galley.sampler.vllm.arguments import engine_arguments
from galley.sampler.vllm.followers import starting_followers
from galley.sampler.vllm.sampler import VllmSampler
from galley.trainer.adaptation import adapt
from galley.trainer.trainer import Trainer


def start_sampler(
    workers: WorkerGroup,
    policy: Trainer,
    recipe: Recipe,
    quirks: Sequence[Quirk] = (),
    *,
    is_resident: bool = False,
) -> Sampler:
    """Starts `rollout.engine` for the policy. The caller first offloads trainers in its way.

    With `is_resident`, a colocated built-in sampler keeps its memory between rollouts.
    """
    rollout = recipe.rollout
    if rollout.engine == "vllm":
        arguments = engine_arguments(workers, policy, recipe, quirks)
        with starting_followers(workers.pool, arguments, quirks):
            return VllmSampler(workers, policy, arguments, quirks, rollout)
    if rollout.placement == "colocated":
        return BuiltinSampler(workers, policy, rollout.cache_gib, is_resident=is_resident)
    replicas, source = WorkerGroup(workers.pool, "replica"), policy.spec.source
    adapt(replicas, source, recipe.trainer.dtype)
    start = partial(
        BuiltinReplica, policy.spec, int(rollout.cache_gib * 2**30), rollout.keep_resident
    )
    return ReplicaSampler(workers, policy, RemoteObject(replicas, "sampler", start))

"""Starts the sampler that a recipe asks for."""

from collections.abc import Sequence

from galley.cluster.group import WorkerGroup
from galley.family import Quirk
from galley.recipe import Recipe
from galley.sampler.base import Sampler
from galley.sampler.builtin.sampler import BuiltinSampler
from galley.sampler.vllm.arguments import engine_arguments
from galley.sampler.vllm.sampler import VllmSampler
from galley.trainer.trainer import Trainer


def start_sampler(
    workers: WorkerGroup, policy: Trainer, recipe: Recipe, quirks: Sequence[Quirk] = ()
) -> Sampler:
    """Starts `rollout.engine` for the policy. The caller first offloads trainers in its way."""
    rollout = recipe.rollout
    if rollout.engine != "vllm":
        return BuiltinSampler(workers, policy, rollout.cache_gib)
    return VllmSampler(
        workers,
        policy,
        engine_arguments(workers, policy, recipe, quirks),
        quirks,
        colocated=rollout.placement == "colocated",
        per_sample_seeds=rollout.per_sample_seeds,
    )

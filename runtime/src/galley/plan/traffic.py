"""Counts the bytes of weights, gradients and optimizer state that one step moves."""

import math

from galley.plan.dimensions import FLOAT32
from galley.plan.memory import has_sampler_copy, held_by_role, stays_on_host, takes_turns
from galley.plan.pass_memory import microbatches
from galley.plan.placement import Placement, is_sharded
from galley.plan.sampler_memory import SamplerMemory
from galley.plan.unsharded import Unsharded
from galley.plan.workload import Parts, Workload, pipeline_stages
from galley.recipe import Recipe

WEIGHT_SYNC, OFFLOADING = "weight sync", "offloading"
REDUCTION, GATHERING = "gradient reduction", "parameter gathering"


def step_traffic(
    recipe: Recipe,
    workload: Workload,
    unsharded: Unsharded,
    sampler: SamplerMemory,
    sleep_keeps_weights: bool,
) -> Parts:
    """Returns the bytes that arrive anywhere in one step, summed over all the devices."""
    moved = trainer_traffic(recipe, workload, unsharded)
    if not has_sampler_copy(recipe):
        return moved
    devices, is_alone = Placement.of(recipe).sampler_devices, workload.syncs_adapter_alone
    if takes_turns(recipe) and (sleep_keeps_weights or is_alone):
        # vLLM copies its weights out at each sleep, and the built-in sampler only at its first.
        copies = 2 if recipe.rollout.engine == "vllm" else 1
        moved[OFFLOADING] += copies * devices * sampler.weights
    received = workload.width * workload.trained if is_alone else sampler.weights
    return {WEIGHT_SYNC: devices * received} | moved


def trainer_traffic(recipe: Recipe, workload: Workload, unsharded: Unsharded) -> Parts:
    """Returns the traffic of the trainers alone. A collective counts as if it ran in a ring."""
    t, needs, model = recipe.trainer, recipe.algorithm.needs, workload.policy
    ranks, width = Placement.of(recipe).trainer_devices, workload.width
    learners = 1 + ("critic" in needs.models)
    offloaded = reduced = gathered = 0.0
    if is_sharded(t, ranks):  # each pass over each micro-batch gathers, and each backward reduces
        count = _passes(recipe, ranks)
        layers = model.layers * (model.layer_dense + model.layer_experts)
        # The reference, the critic and a policy that updates several times score the step first.
        scorers = ("reference" in needs.models) + (learners - 1) + (needs.updates > 1)
        weights = (learners + scorers) * model.parameters + learners * layers
        if workload.adapter:
            weights += (2 * learners + scorers) * workload.trained
        gathered = count * width * weights * (ranks - 1)
        if unsharded.parameters:  # each update gathers once, and so does each scoring
            whole = model.parameters + sum(workload.adapter or ())
            gathered = (needs.updates * learners + scorers) * width * whole * (ranks - 1)
        reductions = needs.updates if unsharded.gradients else count
        reduced = reductions * FLOAT32 * learners * workload.trained * (ranks - 1)
        if t.offload_params:  # shards go up as they are stored, and gradients come down
            stored = width if workload.adapter else FLOAT32
            offloaded = count * (stored * weights + FLOAT32 * learners * workload.trained)
    else:
        copies = needs.updates * learners * _redundant_parameters(recipe, workload, ranks)
        gathered, reduced = width * copies, FLOAT32 * copies
    if (teacher := workload.teacher) and (of_teacher := recipe.for_teacher):
        fetched = _passes(of_teacher, ranks) * width * teacher.parameters
        gathered += fetched * (ranks - 1) * is_sharded(of_teacher.trainer, ranks)
        offloaded += fetched * of_teacher.trainer.offload_params
    offloaded += _offloaded_bytes(recipe, workload, ranks)
    return {OFFLOADING: offloaded, REDUCTION: reduced, GATHERING: gathered}


def _passes(recipe: Recipe, ranks: int) -> int:
    return max(math.ceil(microbatches(recipe, ranks).per_step), recipe.algorithm.needs.updates)


def _redundant_parameters(recipe: Recipe, workload: Workload, ranks: int) -> float:
    """Counts the copies of trained parameters on Megatron's ranks, beyond the first of each."""
    t, model = recipe.trainer, workload.policy
    if adapter := workload.adapter:
        dense, experts = float(adapter.dense * t.tp), float(adapter.experts * t.etp)
    else:
        experts = model.layers * model.layer_experts
        dense = model.parameters - experts
    stage = ranks // t.pp
    return dense * (stage // t.tp - 1) + experts * (stage // (t.ep * t.etp) - 1)


def _offloaded_bytes(recipe: Recipe, workload: Workload, ranks: int) -> float:
    """Counts both directions of what is offloaded whole. Frozen weights go to the host once."""
    t, turns = recipe.trainer, takes_turns(recipe)
    if not (turns or t.offload_optimizer):
        return 0.0
    trips, total = recipe.algorithm.needs.updates if t.offload_optimizer else 1, 0.0
    for stage in pipeline_stages(t, workload.policy.layers):
        for role, held in held_by_role(recipe, workload, stage).items():
            if not stays_on_host(recipe, role):
                frozen = held.frozen if workload.adapter or not held.gradients else 0
                total += 2 * trips * held.optimizer + turns * (2 * held.weights - frozen)
    return total * ranks / t.pp

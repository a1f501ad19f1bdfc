"""Estimates the bytes of tensors on a device of one pipeline stage, in each phase of a step."""

from galley.plan.dimensions import FLOAT32
from galley.plan.pass_memory import pass_memory
from galley.plan.placement import Placement, needs_process_group
from galley.plan.sampler_memory import SamplerMemory
from galley.plan.trainer_memory import TrainerMemory, trainer_memory
from galley.plan.unsharded import NOTHING_WHOLE, Unsharded
from galley.plan.workload import Parts, Stage, Workload, fullest_stages
from galley.recipe import Recipe

SYNC_BUCKET_BYTES = 2**28
ROUNDS_IN_MEMORY = 3
"""While one round of weights is packed, one travels and one is used. Each has two ends."""


def has_sampler_copy(recipe: Recipe) -> bool:
    """True if the sampler has weights of its own, so that each step must sync them."""
    is_alone = recipe.cluster.devices == 1 and recipe.rollout.engine == "builtin"
    needs_copy = not is_alone or needs_process_group(*recipe.layouts)
    return needs_copy and recipe.algorithm.needs.rollouts


def takes_turns(recipe: Recipe) -> bool:
    """True if the trainers offload everything while the sampler works on the same devices."""
    return recipe.rollout.placement == "colocated" and has_sampler_copy(recipe)


def held_by_role(recipe: Recipe, workload: Workload, stage: Stage) -> dict[str, TrainerMemory]:
    """Returns a rank's share of each model. The teacher's is that of its own fullest stage."""
    models, ranks = recipe.algorithm.needs.models, Placement.of(recipe).trainer_devices
    policy = trainer_memory(
        recipe.trainer, workload.policy, workload.adapter, workload.width, ranks, stage
    )
    held = {"policy": policy}
    if "reference" in models and not workload.adapter:
        held["reference"] = TrainerMemory(policy.frozen, 0, 0, policy.frozen)
    if "critic" in models:
        held["critic"] = policy
    if (teacher := workload.teacher) and (of_teacher := recipe.for_teacher):
        frozen = max(
            trainer_memory(of_teacher.trainer, teacher, None, workload.width, ranks, own).frozen
            for own in fullest_stages(of_teacher.trainer, teacher.layers)
        )
        held["teacher"] = TrainerMemory(frozen, 0, 0, frozen)
    return held


def stays_on_host(recipe: Recipe, role: str) -> bool:
    """True if `offload_params` keeps all of this model's share on the host."""
    of_teacher = recipe.for_teacher if role == "teacher" else None
    return (of_teacher or recipe).trainer.offload_params


def memory_by_phase(
    recipe: Recipe,
    workload: Workload,
    sampler: SamplerMemory,
    stage: Stage,
    unsharded: Unsharded = NOTHING_WHOLE,
) -> dict[str, Parts]:
    """Returns the bytes of each part in each phase."""
    settings, needs, turns = recipe.trainer, recipe.algorithm.needs, takes_turns(recipe)
    model, ranks = workload.policy, Placement.of(recipe).trainer_devices
    shares = held_by_role(recipe, workload, stage)
    on_device = {
        role: TrainerMemory(0, 0, 0, 0) if stays_on_host(recipe, role) else share
        for role, share in shares.items()
    }
    held = on_device.pop("policy")
    others = {
        role: own.weights + own.gradients + own.optimizer * (not settings.offload_optimizer)
        for role, own in on_device.items()
    }
    resident = {"weights": held.weights, "gradients": held.gradients, "optimizer": held.optimizer}
    in_passes = resident | others
    # After sampling the optimizer stays on the host until the step's first update needs it.
    if settings.offload_optimizer or (turns and needs.updates == 1):
        del in_passes["optimizer"]
    if workload.is_host:  # offloading frees nothing, since the device is the host
        everything = sum(own.weights + own.gradients + own.optimizer for own in shares.values())
        if (offloaded := everything - sum(in_passes.values())) > 1:
            in_passes["offloaded"] = offloaded

    phases = {}
    if (teacher := workload.teacher) and (of_teacher := recipe.for_teacher):
        passes = (
            pass_memory(of_teacher, teacher, workload, ranks, own, "none")
            for own in fullest_stages(of_teacher.trainer, teacher.layers)
        )
        phases["teacher"] = in_passes | max(passes, key=lambda parts: sum(parts.values()))
    phases["backward"] = in_passes | pass_memory(
        recipe, model, workload, ranks, stage, "adapter" if workload.adapter else "all", unsharded
    )
    if any(unsharded):
        phases["backward"]["unsharded"] = unsharded.extra_bytes(workload, ranks)
    phases["optimizer step"] = resident | others
    # A save or an export brings an offloaded optimizer back, and releases the gradients' buffers.
    exporting = {"buffers": 2 * _arriving(FLOAT32 * workload.trained)}
    saving = {"weights": held.weights, "optimizer": held.optimizer} | others | exporting
    if not needs.rollouts:
        return phases | {"checkpoint": saving}

    sampling = {"sampler weights": sampler.weights, "sampler cache": sampler.cache}
    if turns:
        sent = held.weights - held.frozen * workload.syncs_adapter_alone
        buffers = _sending_bytes(recipe, workload) + _loading_bytes(recipe, workload)
        syncing = {"weights": sent, "sampler weights": sampler.weights, "buffers": buffers}
        phases["weight sync"] = syncing
    elif recipe.rollout.placement == "split":  # nothing makes way for the sampler
        staying = resident | others
        if settings.offload_optimizer:
            del staying["optimizer"]
        if settings.backend != "megatron":  # only Megatron keeps its buffers between updates
            del staying["gradients"]
        phases["weight sync"] = staying | {"buffers": _sending_bytes(recipe, workload)}
    else:
        sampling = resident | others | {"sampler cache": sampler.cache}
    return phases | {"sampling": sampling, "checkpoint": saving}


def receiving_bytes(recipe: Recipe, workload: Workload) -> float:
    """Returns what a sync adds on a device that only samples."""
    return _arriving(_synced_bytes(workload)) + _loading_bytes(recipe, workload)


def _synced_bytes(workload: Workload) -> int:
    alone = workload.syncs_adapter_alone
    return workload.width * (workload.trained if alone else workload.policy.parameters)


def _arriving(total: int) -> int:
    """Returns the bytes of the buffers at one end, while `total` bytes move in rounds."""
    return min(ROUNDS_IN_MEMORY * SYNC_BUCKET_BYTES, total)


def _sending_bytes(recipe: Recipe, workload: Workload) -> float:
    """Returns the rounds' buffers, and the copies of a rank's share of one tensor."""
    t, model, ranks = recipe.trainer, workload.policy, Placement.of(recipe).trainer_devices
    copies = 2 * FLOAT32 * workload.merges_adapter  # the adapter's product, and the sum
    if t.backend == "megatron":
        ranks = t.ep * t.etp if model.experts else t.tp
        copies += workload.width * (not workload.syncs_adapter_alone)  # its blocks are joined
    return 2 * _arriving(_synced_bytes(workload)) + copies * model.largest_in_layer / ranks


def _loading_bytes(recipe: Recipe, workload: Workload) -> float:
    """Returns a worker's shard of one module, and the whole shapes in which vLLM takes it."""
    if recipe.rollout.engine != "vllm":
        return 0
    if workload.syncs_adapter_alone:  # vLLM holds the adapter beside its base
        return _synced_bytes(workload)
    model, tp = workload.policy, recipe.rollout.tp
    # vLLM keeps both of the experts' matrices until it has them all.
    largest = max(model.embedding, model.layer_experts or model.largest_in_layer)
    whole = largest
    if recipe.rollout.expert_parallel:  # it is handed only its own experts
        whole = max(model.embedding, model.layer_experts / tp)
    return workload.width * (whole + largest / tp)

"""Estimates the bytes of tensors on the fullest device, in each phase of a step."""

import math
from dataclasses import dataclass
from typing import Literal

from galley.family.tensors import count_parameters
from galley.plan.adapter import Adapter
from galley.plan.dimensions import FLOAT32, Dimensions
from galley.plan.placement import Placement, needs_process_group
from galley.plan.sampler_memory import SamplerMemory
from galley.plan.trainer_memory import stage_layers, trainer_memory, with_adapter
from galley.recipe import Recipe

# Each chunk of logits adds to the whole head's gradient, so a device needs hundreds of rows in one.
HOST_LOGIT_CHUNK, DEVICE_LOGIT_CHUNK, LOGIT_COPIES = 2**25, 2**27, 2
SYNC_BUCKET_BYTES = 2**29
Parts = dict[str, float]


@dataclass(frozen=True)
class Models:
    """Says what a run holds on its devices."""

    policy: Dimensions
    adapter: Adapter | None = None
    merges_adapter: bool = False
    teacher: Dimensions | None = None


def memory_by_phase(
    recipe: Recipe, models: Models, width: int, device_bytes: float, is_host: bool
) -> dict[str, Parts]:
    """Returns the bytes of each part in each phase. `width` is the compute dtype's size."""
    settings, needs, rollout = recipe.trainer, recipe.algorithm.needs, recipe.rollout
    model, adapter, ranks = models.policy, models.adapter, Placement.of(recipe).trainer_devices
    held = trainer_memory(recipe, model, width, ranks)
    if adapter:
        held = with_adapter(held, recipe, adapter, model, width, ranks)
    has_copy = rollout.engine == "vllm" or ranks > 1 or needs_process_group(*recipe.layouts)
    is_colocated = needs.rollouts and rollout.placement != "split"
    takes_turns = is_colocated and has_copy
    others: Parts = {}
    if "reference" in needs.models and not adapter:
        others["reference"] = held.frozen
    if "critic" in needs.models:
        others["critic"] = (
            held.weights + held.gradients + held.optimizer * (not settings.offload_optimizer)
        )
    resident = {"weights": held.weights, "gradients": held.gradients, "optimizer": held.optimizer}
    # After sampling the optimizer stays on the host until the step's first update needs it.
    returns_late = takes_turns and needs.updates == 1
    in_passes = dict(resident)
    if settings.offload_optimizer or returns_late:
        del in_passes["optimizer"]
    phases = {}
    if models.teacher and (of_teacher := recipe.for_teacher):
        teacher = trainer_memory(of_teacher, models.teacher, width, ranks)
        others["teacher"] = teacher.frozen
        scoring = _microbatch_bytes(of_teacher, models.teacher, width, ranks, is_host, "none")
        gathered = {"teacher": teacher.frozen + teacher.gathered_frozen}
        phases["teacher"] = in_passes | others | gathered | scoring
    backward = (
        in_passes
        | {"weights": held.weights + held.gathered}
        | _microbatch_bytes(recipe, model, width, ranks, is_host, "adapter" if adapter else "all")
    )
    phases |= {"backward": backward | others, "optimizer step": resident | others}
    # A save brings an offloaded optimizer back, and releases the gradients' buffers.
    saving = {"weights": held.weights, "optimizer": held.optimizer}
    whole = _gathered_values(recipe, model, ranks)
    trained = (
        3 * max(math.prod(spec.shape) for spec in adapter.tensors.values()) if adapter else whole
    )
    checkpoint = {"checkpoint": saving | others | {"gathered": FLOAT32 * trained}}
    if not needs.rollouts:
        return phases | checkpoint

    sampler = SamplerMemory(recipe, model, width, device_bytes)
    sampling = {"sampler weights": sampler.weights, "sampler cache": sampler.cache}
    bucket, gathering, sent = largest_bucket(model, width), width * whole, held.weights
    if adapter and models.merges_adapter:  # the product and the sum are float32
        gathering += FLOAT32 * model.largest_in_layer
    elif adapter:
        bucket = min(SYNC_BUCKET_BYTES, width * count_parameters(adapter.tensors))
        gathering, sent = width * trained, held.weights - held.frozen
    if takes_turns:
        in_transit = max(gathering, 3 * bucket)  # gathered, packed, received
        phases["weight sync"] = {"weights": sent, "sampler weights": sampler.weights + in_transit}
    elif rollout.placement == "split":  # nothing makes way, since the sampler has its own devices
        staying = dict(resident)
        if settings.offload_optimizer:
            del staying["optimizer"]
        if settings.backend != "megatron":  # only Megatron keeps its buffers between updates
            del staying["gradients"]
        phases["weight sync"] = staying | others | {"gathered": max(gathering, 2 * bucket)}
    else:
        sampling = resident | others | {"sampler cache": sampler.cache}
    return phases | {"sampling": sampling} | checkpoint


def largest_bucket(model: Dimensions, width: int) -> int:
    """Returns the bytes of a sync's largest bucket. A tensor larger than a bucket is not cut."""
    return min(max(SYNC_BUCKET_BYTES, width * model.embedding), width * model.parameters)


def _gathered_values(recipe: Recipe, model: Dimensions, ranks: int) -> float:
    """Returns the most values that a rank holds while it assembles whole tensors, one by one."""
    t = recipe.trainer
    if t.backend != "megatron":
        if ranks == 1 and not t.offload_params:
            return 0
        # The rank's own rows, the whole tensor, and the one before it, which is still in use.
        return (2 + 1 / ranks) * model.largest_tensor

    def copies(parts: int) -> float:
        """Counts the gathered, joined and reordered copies, and the rank's own shard."""
        return 3 + (1 / parts if parts > 1 else 0)

    # A save goes through the model three times, so an untied head is in use as the embedding comes.
    return max(
        (copies(t.tp) + (not model.tied)) * model.embedding,
        copies(t.etp if model.layer_experts else t.tp) * model.largest_in_layer,
    )


def _microbatch_bytes(
    recipe: Recipe,
    model: Dimensions,
    width: int,
    ranks: int,
    is_host: bool,
    gradient: Literal["all", "adapter", "none"],
) -> Parts:
    """Returns the bytes that a micro-batch adds while it goes through the model."""
    t, prompt, response = recipe.trainer, recipe.data.max_prompt_tokens, recipe.longest_response
    groups, size = recipe.rows_per_step, recipe.samples_per_row
    # A preference pair is never divided between micro-batches.
    unit = prompt + response * (size if recipe.algorithm.needs.data == "preferences" else 1)
    share = (
        groups * (prompt * (1 if t.packing else size) + size * response) * t.replica_size / ranks
    )
    # A shared prefix does not count towards a budget that a sample exceeds anyway. Conversations
    # may share their first turns too.
    prefix = prompt + response * (recipe.algorithm.needs.data == "demonstrations")
    uncounted = prefix if t.packing and unit > t.tokens_per_microbatch else 0
    tokens = max(min(uncounted + t.tokens_per_microbatch, share), unit) / t.cp
    in_flight = stage_layers(recipe, model) * min(t.pp, max(share / (tokens * t.cp), 1))
    spare = 0 if is_host and width == FLOAT32 else model.layer_spare_activations
    layer = (model.layer_activations + spare) / t.tp
    boundary = model.hidden / (t.tp if t.sequence_parallel else 1)
    kept = in_flight * boundary + layer if t.recompute else in_flight * layer
    if gradient == "none":
        kept = layer
    chunk = min(
        HOST_LOGIT_CHUNK if is_host else DEVICE_LOGIT_CHUNK, tokens * model.vocabulary / t.tp
    )
    head_gradient = (FLOAT32 + width * (width != FLOAT32)) * model.embedding / t.tp
    return {
        "activations": width * tokens * kept,
        "logits": LOGIT_COPIES * FLOAT32 * chunk + head_gradient * (gradient == "all"),
    }

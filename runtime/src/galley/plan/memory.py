"""Estimates the bytes of tensors on the fullest device, in each phase of a step."""

import math
from dataclasses import dataclass
from typing import Literal

from galley.family.tensors import count_parameters
from galley.plan.adapter import Adapter
from galley.plan.dimensions import FLOAT32, Dimensions
from galley.plan.placement import Placement, needs_process_group
from galley.plan.sampler_memory import SamplerMemory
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


@dataclass(frozen=True)
class _TrainerMemory:
    weights: float
    gradients: float
    optimizer: float
    frozen: float
    """The weights of a model that does not train."""
    gathered: float = 0.0
    """The bytes that FSDP2 holds unsharded while it computes."""
    gathered_frozen: float = 0.0


def memory_by_phase(
    recipe: Recipe, models: Models, width: int, device_bytes: float, is_host: bool
) -> dict[str, Parts]:
    """Returns the bytes of each part in each phase. `width` is the compute dtype's size."""
    settings, needs, rollout = recipe.trainer, recipe.algorithm.needs, recipe.rollout
    model, adapter, ranks = models.policy, models.adapter, Placement.of(recipe).trainer_devices
    held = _trainer_memory(recipe, model, width, ranks)
    if adapter:
        held = _with_adapter(held, recipe, adapter, model, width, ranks)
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
        teacher = _trainer_memory(of_teacher, models.teacher, width, ranks)
        others["teacher"] = teacher.frozen
        scoring = _microbatch_bytes(of_teacher, models.teacher, width, ranks, is_host, "none")
        phases["teacher"] = (
            in_passes | {"teacher": teacher.frozen + teacher.gathered_frozen} | scoring
        )
    backward = (
        in_passes
        | {"weights": held.weights + held.gathered}
        | _microbatch_bytes(recipe, model, width, ranks, is_host, "adapter" if adapter else "all")
    )
    phases |= {"backward": backward, "optimizer step": resident}
    phases = {name: parts | others | parts for name, parts in phases.items()}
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


def _trainer_memory(recipe: Recipe, model: Dimensions, width: int, ranks: int) -> _TrainerMemory:
    of_backend = _megatron if recipe.trainer.backend == "megatron" else _fsdp
    return of_backend(recipe, model, width, ranks)


def _with_adapter(
    full: _TrainerMemory,
    recipe: Recipe,
    adapter: Adapter,
    model: Dimensions,
    width: int,
    ranks: int,
) -> _TrainerMemory:
    """Returns the memory of a frozen model and its adapter, given that of training all of it."""
    t = recipe.trainer
    dense, experts = (adapter.count_parameters(of_experts=flag) for flag in (False, True))
    state, weight_bytes = 2 * FLOAT32 + FLOAT32 * (width != FLOAT32), width
    if t.backend == "megatron":  # each rank of TP and ETP holds the factors whole
        share = _stage_layers(recipe, model) / model.layers
        local = share * (dense + experts / t.ep)
        owned = share * (dense * t.tp + experts * t.etp) * t.pp / ranks
    else:
        local = owned = 0 if t.offload_params else (dense + experts) / ranks
        if ranks > 1:
            state, weight_bytes = 2 * FLOAT32, FLOAT32
    weights = full.frozen + weight_bytes * local
    return _TrainerMemory(
        weights, FLOAT32 * local, state * owned, full.frozen, full.gathered_frozen
    )


def _megatron(recipe: Recipe, model: Dimensions, width: int, ranks: int) -> _TrainerMemory:
    t = recipe.trainer
    layers, ends = _stage_layers(recipe, model), 1 if model.tied or t.pp > 1 else 2
    dense = (layers * model.layer_dense + ends * model.embedding) / t.tp
    experts = layers * model.layer_experts / (t.ep * t.etp)
    # Each parameter's state is divided among the ranks that hold the same part of it.
    owned = (dense * t.tp + experts * t.ep * t.etp) * t.pp / ranks
    state = 2 * FLOAT32 + FLOAT32 * (width != FLOAT32)
    local = dense + experts
    return _TrainerMemory(width * local, FLOAT32 * local, state * owned, width * local)


def _fsdp(recipe: Recipe, model: Dimensions, width: int, ranks: int) -> _TrainerMemory:
    own = model.parameters / ranks
    if ranks == 1 and not recipe.trainer.offload_params:
        state = 2 * FLOAT32 + FLOAT32 * (width != FLOAT32)
        return _TrainerMemory(width * own, FLOAT32 * own, state * own, width * own)
    layer, ends = model.layer_dense + model.layer_experts, (2 - model.tied) * model.embedding
    # The embeddings and two layers, their gradients, and a float32 buffer to reduce them in.
    gathered = width * (2 * ends + 3 * layer) + FLOAT32 * max(layer, ends)
    own = 0 if recipe.trainer.offload_params else own
    # The root is gathered through a buffer of its own size, and a layer while the next one arrives.
    frozen = width * (ends + max(ends, 3 * layer))
    trained = FLOAT32 * own
    return _TrainerMemory(trained, trained, 2 * trained, width * own, gathered, frozen)


def _stage_layers(recipe: Recipe, model: Dimensions) -> float:
    t = recipe.trainer
    ends = [count for count in (t.first_stage_layers, t.last_stage_layers) if count]
    return max([*ends, (model.layers - sum(ends)) / max(t.pp - len(ends), 1)])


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
    in_flight = _stage_layers(recipe, model) * min(t.pp, max(share / (tokens * t.cp), 1))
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

"""Estimates the bytes that one rank holds for a model's weights, gradients and optimizer."""

from dataclasses import dataclass

from galley.plan.adapter import Adapter
from galley.plan.dimensions import FLOAT32, Dimensions
from galley.recipe import Recipe


@dataclass(frozen=True)
class TrainerMemory:
    weights: float
    gradients: float
    optimizer: float
    frozen: float
    """The weights of a model that does not train."""
    gathered: float = 0.0
    """The bytes that FSDP2 holds unsharded while it computes."""
    gathered_frozen: float = 0.0
    """The same for a model whose weights need no gradient."""


def trainer_memory(recipe: Recipe, model: Dimensions, width: int, ranks: int) -> TrainerMemory:
    of_backend = _megatron if recipe.trainer.backend == "megatron" else _fsdp
    return of_backend(recipe, model, width, ranks)


def with_adapter(
    full: TrainerMemory,
    recipe: Recipe,
    adapter: Adapter,
    model: Dimensions,
    width: int,
    ranks: int,
) -> TrainerMemory:
    """Returns the memory of a frozen model and its adapter, given that of training all of it."""
    t = recipe.trainer
    dense, experts = (adapter.count_parameters(of_experts=flag) for flag in (False, True))
    state, weight_bytes = 2 * FLOAT32 + FLOAT32 * (width != FLOAT32), width
    if t.backend == "megatron":  # each rank of TP and ETP holds the factors whole
        share = stage_layers(recipe, model) / model.layers
        local = share * (dense + experts / t.ep)
        owned = share * (dense * t.tp + experts * t.etp) * t.pp / ranks
    else:
        local = owned = 0 if t.offload_params else (dense + experts) / ranks
        if ranks > 1:
            state, weight_bytes = 2 * FLOAT32, FLOAT32
    weights = full.frozen + weight_bytes * local
    return TrainerMemory(weights, FLOAT32 * local, state * owned, full.frozen, full.gathered_frozen)


def _megatron(recipe: Recipe, model: Dimensions, width: int, ranks: int) -> TrainerMemory:
    t = recipe.trainer
    layers, ends = stage_layers(recipe, model), 1 if model.tied or t.pp > 1 else 2
    dense = (layers * model.layer_dense + ends * model.embedding) / t.tp
    experts = layers * model.layer_experts / (t.ep * t.etp)
    # Each parameter's state is divided among the ranks that hold the same part of it.
    owned = (dense * t.tp + experts * t.ep * t.etp) * t.pp / ranks
    state = 2 * FLOAT32 + FLOAT32 * (width != FLOAT32)
    local = dense + experts
    return TrainerMemory(width * local, FLOAT32 * local, state * owned, width * local)


def _fsdp(recipe: Recipe, model: Dimensions, width: int, ranks: int) -> TrainerMemory:
    own = model.parameters / ranks
    if ranks == 1 and not recipe.trainer.offload_params:
        state = 2 * FLOAT32 + FLOAT32 * (width != FLOAT32)
        return TrainerMemory(width * own, FLOAT32 * own, state * own, width * own)
    layer, ends = model.layer_dense + model.layer_experts, (2 - model.tied) * model.embedding
    # The embeddings and two layers, their gradients, and a float32 buffer to reduce them in.
    gathered = width * (2 * ends + 3 * layer) + FLOAT32 * max(layer, ends)
    own = 0 if recipe.trainer.offload_params else own
    # The root is gathered through a buffer of its own size, and a layer while the next one arrives.
    frozen = width * (ends + max(ends, 3 * layer))
    trained = FLOAT32 * own
    return TrainerMemory(trained, trained, 2 * trained, width * own, gathered, frozen)


def stage_layers(recipe: Recipe, model: Dimensions) -> float:
    t = recipe.trainer
    ends = [count for count in (t.first_stage_layers, t.last_stage_layers) if count]
    return max([*ends, (model.layers - sum(ends)) / max(t.pp - len(ends), 1)])

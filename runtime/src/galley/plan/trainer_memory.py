"""Estimates the bytes that one rank holds for a model's weights, gradients and optimizer."""

from typing import NamedTuple

from galley.plan.dimensions import FLOAT32, Dimensions
from galley.plan.placement import is_sharded
from galley.plan.workload import AdapterSize, Stage
from galley.recipe.schema import Trainer

MOMENT_BYTES = 2 * FLOAT32


class TrainerMemory(NamedTuple):
    """Gives a rank's share in bytes, whether it is on the device or offloaded."""

    weights: float
    gradients: float
    optimizer: float
    frozen: float
    """The weights of a model that does not train. Under LoRA, they are part of `weights`."""


def stage_parameters(trainer: Trainer, model: Dimensions, stage: Stage) -> tuple[float, float]:
    """Counts a stage's dense parameters and its experts', before they are divided."""
    ends = (stage.number == 0) + (stage.number == trainer.pp - 1)
    embeddings = min(ends, 1) if model.tied else ends
    dense = stage.layers * model.layer_dense + embeddings * model.embedding
    return dense, stage.layers * model.layer_experts


def trainer_memory(
    trainer: Trainer,
    model: Dimensions,
    adapter: AdapterSize | None,
    width: int,
    ranks: int,
    stage: Stage,
) -> TrainerMemory:
    t = trainer
    if is_sharded(t, ranks):  # the shards that train are their own float32 masters
        frozen = width * model.parameters / ranks
        own = (sum(adapter) if adapter else model.parameters) / ranks
        weights = FLOAT32 * own + (frozen if adapter else 0)
        return TrainerMemory(weights, FLOAT32 * own, MOMENT_BYTES * own, frozen)
    dense, experts = stage_parameters(t, model, stage)
    local = dense / t.tp + experts / (t.ep * t.etp)
    frozen = width * local
    if adapter:  # each rank of TP and of ETP holds the factors whole
        share = stage.layers / model.layers
        local = share * (adapter.dense + adapter.experts / t.ep)
        dense, experts = share * adapter.dense * t.tp, share * adapter.experts * t.etp
    # Each parameter's state is divided among the ranks that hold the same part of it.
    owned = (dense + experts) * t.pp / ranks
    state = MOMENT_BYTES + FLOAT32 * (width != FLOAT32)
    weights = width * local + (frozen if adapter else 0)
    return TrainerMemory(weights, FLOAT32 * local, state * owned, frozen)

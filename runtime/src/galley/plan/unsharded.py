"""Chooses what FSDP2 keeps whole between micro-batches, where a device has room for it."""

from typing import NamedTuple

from galley.plan.dimensions import FLOAT32
from galley.plan.pass_memory import microbatches
from galley.plan.placement import Placement
from galley.plan.workload import Workload
from galley.recipe import Recipe

SPARE = 0.25
"""This share of the usable memory stays free. It covers the estimate's error, and the sharded
gradients that a second `accumulate` before a step holds beside the whole ones."""


class Unsharded(NamedTuple):
    """Says what each rank keeps whole during one call that scores or accumulates."""

    gradients: bool = False
    """They are reduced in the last micro-batch only."""
    parameters: bool = False
    """They are gathered in the first micro-batch only."""

    @property
    def names(self) -> list[str]:
        return [name for name, is_kept in self._asdict().items() if is_kept]

    def extra_bytes(self, workload: Workload, ranks: int) -> float:
        """Returns what this adds to the backward pass."""
        model = workload.policy
        # The embedding and the head stay gathered anyway, and so does the layer that computes.
        layers = (model.layers - 1) * (model.layer_dense + model.layer_experts)
        parameters = workload.width * (layers + sum(workload.adapter or ()))
        # A gradient's shard is made only as the whole is freed.
        gradients = FLOAT32 * workload.trained * (1 - 1 / ranks)
        return self.gradients * gradients + self.parameters * parameters


def choose_unsharded(recipe: Recipe, workload: Workload, room: float) -> Unsharded:
    """Returns the most that fits in `room` bytes, the gradients first."""
    t, ranks = recipe.trainer, Placement.of(recipe).trainer_devices
    if t.backend != "fsdp" or ranks == 1 or t.offload_params or not t.keep_unsharded:
        return Unsharded()
    accumulates = microbatches(recipe, ranks).per_step > recipe.algorithm.needs.updates
    options = (Unsharded(g, p) for g in (accumulates, False) for p in (True, False))
    return next((own for own in options if own.extra_bytes(workload, ranks) <= room), Unsharded())

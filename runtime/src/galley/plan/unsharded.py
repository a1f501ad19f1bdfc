"""Describes what FSDP2 keeps whole between micro-batches. `Fit.unsharded` chooses it."""

from typing import NamedTuple

from galley.plan.dimensions import FLOAT32
from galley.plan.workload import Workload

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
        """Returns the bytes that are kept, beyond those that a pass holds anyway."""
        model = workload.policy
        # The embedding and the head stay gathered anyway, and so does the layer that computes.
        layers = (model.layers - 1) * (model.layer_dense + model.layer_experts)
        parameters = workload.width * (layers + sum(workload.adapter or ()))
        # A gradient's shard is made only as the whole is freed.
        gradients = FLOAT32 * workload.trained * (1 - 1 / ranks)
        return self.gradients * gradients + self.parameters * parameters


NOTHING_WHOLE = Unsharded()

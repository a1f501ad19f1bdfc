"""Says what a trainer holds, and which of its tensors train."""

from dataclasses import dataclass

from galley.family import TensorSpec
from galley.family.tensors import HEAD
from galley.model.source import SourceModel
from galley.packing.log_probs import Cutoff
from galley.plan.adapter import Adapter
from galley.plan.unsharded import NOTHING_WHOLE, Unsharded
from galley.recipe import schema


@dataclass(frozen=True)
class TrainerSpec:
    source: SourceModel
    settings: schema.Trainer
    optimizer: schema.Optimizer | None
    """This is None for a frozen model."""
    temperature: float = 1.0
    router_aux_loss_coef: float = 0.0
    cutoff: Cutoff | None = None
    """Top-k and top-p apply to the samples that carry no `support` from their sampler."""
    adapter: Adapter | None = None
    vocabulary: int | None = None
    """If set, the head's rows from this one on are padding, and get no probability."""
    unsharded: Unsharded = NOTHING_WHOLE

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """The tensors of the model, and of its adapter."""
        return self.source.tensors | (self.adapter.tensors if self.adapter else {})

    @property
    def trained(self) -> dict[str, TensorSpec]:
        """The tensors that an optimizer changes, and that a checkpoint therefore holds."""
        if self.adapter is None:
            return self.source.tensors
        value_head = {HEAD: self.source.tensors[HEAD]} if self.source.predicts_values else {}
        return self.adapter.tensors | value_head

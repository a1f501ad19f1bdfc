"""Puts a LoRA adapter on Megatron's fused and sharded layers, as the same model as PEFT's.

Each matrix of a fused parameter has its own A and B. They are small, so every tensor-parallel rank
holds them whole, and uses the rows or columns that go with its shard of the weight.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear

from galley.errors import InputError
from galley.model.lora import merged_router
from galley.model.source import SourceModel
from galley.plan.adapter import ROUTERS, AdaptedWeight, Adapter
from galley.platform.kernels.experts import AdaptedExperts
from galley.trainer.megatron.fusions import Fusion
from galley.trainer.megatron.model import Stage
from galley.trainer.megatron.weights import Binding


class Factors(nn.Module):
    """Holds one weight's A and B, or a stack of those of this rank's experts."""

    def __init__(
        self, adapter: Adapter, weight: AdaptedWeight, base: Binding, source: SourceModel
    ) -> None:
        super().__init__()
        like, self.scale, self.bindings = base.parameter, weight.scale, []
        self.a, self.b = (
            nn.Parameter(like.new_empty(*like.shape[:-2], *adapter.tensors[name].shape[-2:]))
            for name in weight.factors
        )
        axis, fusion = base.fusion.axis, base.fusion
        self.splits_outputs = axis == len(weight.shape) - 2
        self._is_whole = True
        if axis is not None:
            sizes = [source.tensors[name].shape[axis] for name in fusion.sources]
            indices = fusion.indices(sizes, base.group.rank(), base.group.size())
            number = fusion.sources.index(weight.name)
            indices = indices - sum(sizes[:number])
            is_own = (indices >= 0) & (indices < sizes[number])
            self.places = is_own.nonzero()[:, 0].to(like.device)
            """Where this matrix is along the split axis of this rank's shard."""
            self.indices = indices[is_own].to(like.device)
            """Which of the matrix's rows or columns are there."""
            self._is_whole = indices[is_own].equal(torch.arange(sizes[number]))
        for name, parameter in zip(weight.factors, (self.a, self.b), strict=True):
            # A rank sees only its own part of a split factor, and in an expert of both factors.
            is_split = axis is not None and (parameter is self.b) == self.splits_outputs
            binding = Binding(Fusion((name,)), base.holds_experts, parameter)
            binding.has_partial_gradient = is_split or base.holds_experts
            binding.mark_parameter()
            self.bindings.append(binding)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Returns this rank's part of A and of B."""
        if self._is_whole:
            return self.a, self.b
        if self.splits_outputs:
            return self.a, self.b.index_select(-2, self.indices)
        return self.a.index_select(-1, self.indices), self.b


def adapt_stages(
    source: SourceModel, adapter: Adapter, stages: Sequence[Stage], bindings: Sequence[Binding]
) -> list[Binding]:
    """Adapts the modules that hold these bindings' weights, and returns the factors' bindings."""
    owners = {p: m for stage in stages for m in stage.modules() for p in m.parameters(False)}
    is_sequence_parallel, added = stages[0].config.sequence_parallel, []
    for base in bindings:
        weights = (adapter.weights[n] for n in base.fusion.sources if n in adapter.weights)
        if not (parts := [Factors(adapter, weight, base, source) for weight in weights]):
            continue
        module: Any = owners[base.parameter]
        module.lora = nn.ModuleList(parts)
        added += [binding for part in parts for binding in part.bindings]
        if base.holds_experts:
            module.with_adapter = partial(_adapted_experts, parts[0])
        elif (name := base.fusion.sources[0]).endswith(ROUTERS):
            module.with_adapter = partial(_adapted_router, parts[0])
        elif base.fusion.axis is None:
            raise InputError(f"The megatron backend cannot adapt {name}. Set lora.targets.")
        else:
            update = _add_to_columns if parts[0].splits_outputs else _add_to_rows
            module.register_forward_hook(partial(update, is_sequence_parallel))
    for binding in added:  # each rank then sees only its own tokens
        binding.has_partial_gradient |= is_sequence_parallel
    for stage in stages:
        if stage.pre_process:  # Megatron's schedules and recomputation need a gradient to reach it
            stage.embedding.register_forward_hook(_require_gradient)
    return added


def _adapted_experts(factors: Factors, weight: Tensor) -> AdaptedExperts:
    a, b = factors()
    return AdaptedExperts(weight, a, b, factors.scale)


def _adapted_router(factors: Factors, weight: Tensor) -> Tensor:
    a, b = factors()
    return merged_router(weight, a, b, factors.scale)


def _add_to_columns(
    is_sequence_parallel: bool, module: Any, inputs: tuple[Tensor], output: tuple[Tensor, Any]
) -> tuple[Tensor, Any]:
    """Adapts a column-parallel layer. The ranks exchange only the narrow product with A."""
    factors = [part() for part in module.lora]
    low_rank = linear(inputs[0], torch.cat([a for a, _ in factors]))
    if is_sequence_parallel:
        low_rank = tensor_parallel.gather_from_sequence_parallel_region(low_rank)
    else:
        low_rank = tensor_parallel.copy_to_tensor_model_parallel_region(low_rank)
    blocks = []
    for part, (_, b) in zip(module.lora, factors, strict=True):
        block = b.new_zeros(len(module.weight), b.shape[1])
        blocks.append(block.index_copy(0, part.places, b * part.scale))
    return output[0] + linear(low_rank, torch.cat(blocks, 1)), output[1]


def _add_to_rows(
    is_sequence_parallel: bool, module: Any, inputs: tuple[Tensor], output: tuple[Tensor, Any]
) -> tuple[Tensor, Any]:
    """Adapts a row-parallel layer, whose ranks each have a term of the product with A."""
    (part,) = module.lora
    a, b = part()
    low_rank = linear(inputs[0], a)
    if is_sequence_parallel:
        low_rank = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low_rank)
    else:
        low_rank = tensor_parallel.reduce_from_tensor_model_parallel_region(low_rank)
    return output[0] + linear(low_rank * part.scale, b), output[1]


def _require_gradient(embedding: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.detach().requires_grad_(torch.is_grad_enabled())

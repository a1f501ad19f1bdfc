"""Puts a LoRA adapter into a transformers model, with PEFT's names and arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from galley.plan.adapter import AdaptedWeight, Adapter
from galley.platform.kernels.experts import AdaptedExperts


def add_adapter(model: nn.Module, adapter: Adapter, family_blocks: list[nn.Module]) -> None:
    """Gives a model on the meta device each A and B, named as `factor_parameter` says."""
    stand_ins: dict[nn.Module, list[tuple[nn.Module, str, AdaptedWeight]]] = {}
    for weight in adapter.weights.values():
        owner_name, _, attribute = weight.name.rpartition(".")
        owner = model.get_submodule(owner_name)
        for name in weight.factors:
            empty = torch.empty(adapter.tensors[name].shape, device="meta")
            owner.register_parameter(
                factor_parameter(weight, name).rpartition(".")[2], nn.Parameter(empty)
            )
        if isinstance(owner, nn.Linear):
            owner.register_forward_hook(partial(_add_update, weight.scale))
        else:  # the family's own code reads this weight, and calls no module
            block = next(block for block in family_blocks if owner in block.modules())
            stand_ins.setdefault(block, []).append((owner, attribute, weight))
    for block, weights in stand_ins.items():
        block.forward = partial(_with_adapted_weights, block.forward, weights)


def factor_parameter(weight: AdaptedWeight, factor: str) -> str:
    """Returns the name of the parameter that holds this A or B, beside the weight itself."""
    return f"{weight.name}_{'ab'[weight.factors.index(factor)]}"


def merged_router(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Returns a router's adapted weight. It is small, and computes in float32 anyway."""
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale)


def _add_update(scale: float, module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    low_rank = linear(inputs[0], module.weight_a).flatten(0, -2)
    total = torch.addmm(output.flatten(0, -2), low_rank, module.weight_b.T, alpha=scale)
    return total.view(output.shape)


def _with_adapted_weights(
    forward: Callable[..., Tensor],
    weights: list[tuple[nn.Module, str, AdaptedWeight]],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Runs a family's block, which meanwhile finds each of these weights with its adapter on."""
    for owner, attribute, weight in weights:
        tensors = (getattr(owner, attribute + ending) for ending in ("", "_a", "_b"))
        adapt: Callable[..., Any] = AdaptedExperts if weight.holds_experts else merged_router
        vars(owner)[attribute] = adapt(*tensors, weight.scale)  # it hides the parameter
    try:
        return forward(*args, **kwargs)
    finally:
        for owner, attribute, _ in weights:
            del vars(owner)[attribute]

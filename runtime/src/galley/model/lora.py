"""Puts a LoRA adapter into a transformers model, with PEFT's names and arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from galley.plan.adapter import AdaptedWeight, Adapter
from galley.platform.kernels.experts import AdaptedExperts
from galley.platform.kernels.recompute import Origin, origin_of


def add_adapter(model: nn.Module, adapter: Adapter, family_blocks: list[nn.Module]) -> None:
    """Gives a model on the meta device each A and B, named as `factor_parameter` says."""
    weights_by_block: dict[nn.Module, list[tuple[nn.Module, str, AdaptedWeight]]] = {}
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
            weights_by_block.setdefault(block, []).append((owner, attribute, weight))
    for block, weights in weights_by_block.items():
        block.forward = partial(_with_adapted_weights, block.forward, weights)


def factor_parameter(weight: AdaptedWeight, factor: str) -> str:
    """Returns the name of the parameter that holds this A or B, beside the weight itself."""
    return f"{weight.name}_{'ab'[weight.factors.index(factor)]}"


def merged_router(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Returns a router's adapted weight. It is small, and computes in float32 anyway."""
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale)


def _add_update(scale: float, module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    (rows,), a, b = inputs, module.weight_a, module.weight_b
    # The frozen layer needs no copy of its input, so the adapter does without one where it can.
    total: Tensor = _AddUpdate.apply(output, rows, a, b, scale, origin_of(rows))
    return total


class _AddUpdate(torch.autograd.Function):
    """Adds scale x B @ A @ rows to a layer's output in place."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, rows: Tensor, a: Tensor, b: Tensor, scale: float, origin: Origin
    ) -> Tensor:
        low_rank = linear(rows, a).flatten(0, -2).mul_(scale)
        # MindSpeed patches `Tensor.view` to copy a slice, such as one of joined projections.
        torch.ops.aten.view(output, (-1, output.shape[-1])).addmm_(low_rank, b.T)
        ctx.scale, ctx.make_rows = scale, origin.add_reader()
        ctx.save_for_backward(low_rank, a, b, *origin.inputs)
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None, None]:
        (low_rank, a, b, *inputs), flat = ctx.saved_tensors, grad.flatten(0, -2)
        rows, of_low_rank = ctx.make_rows(inputs), (flat @ b).mul_(ctx.scale)
        of_a, of_b = of_low_rank.T @ rows.flatten(0, -2), flat.T @ low_rank
        return grad, (of_low_rank @ a).view(rows.shape), of_a, of_b, None, None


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

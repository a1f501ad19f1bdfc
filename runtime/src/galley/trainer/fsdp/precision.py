"""Implements mixed precision on one rank: bfloat16 compute over float32 master weights."""

from functools import partial

import torch
from torch import Tensor, nn

from galley.model.causal import CausalModel
from galley.model.joined import join_projections
from galley.platform import Platform


def lower_precision(
    model: CausalModel, platform: Platform, dtype: torch.dtype, trainable: bool
) -> dict[str, Tensor]:
    """Casts the float32 parameters, and returns the masters that collect their gradients."""
    if not trainable:
        model.cast_parameters(dtype)
        return {name: parameter.detach() for name, parameter in model.named_parameters()}
    masters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    model.cast_parameters(dtype)
    join_projections(model, platform)
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(partial(_move_gradient, masters[name]))
    return masters


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = (
        parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    )
    parameter.grad = None


@torch.no_grad()
def refresh_from_masters(model: nn.Module, masters: dict[str, Tensor]) -> None:
    for name, parameter in model.named_parameters():
        parameter.copy_(masters[name])

"""Implements mixed precision on one rank: bfloat16 compute over float32 master weights."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from galley.model.causal import CausalModel
from galley.model.joined import join_projections
from galley.platform import Platform


def lower_precision(
    model: CausalModel, platform: Platform, dtype: torch.dtype, masters: Mapping[str, Tensor]
) -> None:
    """Casts the parameters. Their float32 values stay in `masters`, which collect the gradients."""
    model.cast_parameters(dtype)
    join_projections(model, platform)
    parameters = model.tensors()
    for name, master in masters.items():
        parameters[name].register_post_accumulate_grad_hook(partial(_move_gradient, master))


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    # torch calls this for the head too, which has already added its gradient to its master's.
    if parameter.grad is None:
        return
    master.grad = (
        parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    )
    parameter.grad = None


@torch.no_grad()
def refresh_from_masters(parameters: Mapping[str, Tensor], masters: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(masters[name])

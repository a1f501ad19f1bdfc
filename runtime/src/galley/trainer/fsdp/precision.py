"""Computing in bfloat16 over float32 master weights, on one rank."""

from functools import partial

import torch
from torch import Tensor, nn


def lower_precision(model: nn.Module, dtype: torch.dtype, trainable: bool) -> dict[str, Tensor]:
    """Casts the float32 parameters, and returns the masters that collect their gradients."""
    masters: dict[str, Tensor] = dict(model.named_parameters())
    if dtype == torch.float32:
        return masters
    for name, parameter in model.named_parameters():
        if trainable:
            masters[name] = parameter.detach()
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, masters[name]))
        parameter.data = parameter.data.to(dtype)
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
        if parameter is not masters[name]:
            parameter.copy_(masters[name])

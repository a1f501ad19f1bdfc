"""Wraps the collectives that trainers use. A group of None stands for this rank alone."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def summed(tensor: Tensor, group: Group) -> Tensor:
    """All-reduces the tensor in place, outside autograd, and returns it."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor


def stacked(tensor: Tensor, group: Group) -> Tensor:
    """All-gathers the tensor along a new first axis, outside autograd."""
    if group is None or group.size() == 1:
        return tensor[None]
    output = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather_into_tensor(output.view(-1), tensor.detach().reshape(-1), group)
    return output


def exchange(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Runs a differentiable all-to-all, which sends part i of the first axis to rank i."""
    output: Tensor = _AllToAll.apply(tensor, group)
    return output


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, output = group, tensor.new_empty(tensor.shape)
        dist.all_to_all_single(output, tensor.contiguous(), group=group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return exchange(grad, ctx.group), None

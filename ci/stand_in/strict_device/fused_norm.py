"""torch's RMSNorm, which is one kernel each way on a GPU and a chain of operators on the CPU."""

import torch

from strict_device.launches import one_launch
from strict_device.memory import HOST, place_of


def rms_norm(function, hidden, normalized_shape, weight=None, eps=None):
    if weight is None or weight.dtype != hidden.dtype or place_of(hidden) == HOST:
        return function(hidden, normalized_shape, weight, eps)
    return _Norm.apply(hidden, weight, eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, eps):
        ctx.save_for_backward(hidden, weight)
        ctx.eps = eps
        with one_launch("rms_norm"):
            return torch.rms_norm(hidden, weight.shape, weight, eps)

    @staticmethod
    def backward(ctx, grad):
        hidden, weight = (tensor.detach().requires_grad_() for tensor in ctx.saved_tensors)
        with one_launch("rms_norm backward"), torch.enable_grad():
            output = torch.rms_norm(hidden, weight.shape, weight, ctx.eps)
            return *torch.autograd.grad(output, (hidden, weight), grad), None

"""Plain torch in place of `galley.platform.kernels.triton_kernels`, where Triton does not run."""

from functools import partial

import torch
from torch.nn.functional import silu

from strict_device.memory import tensors_in
from strict_device.state import require
from strict_device.triton_launches import launch_kernel


def _kernel(function):
    def checked(*args):
        is_dense = all(x.stride(-1) == 1 or x.numel() <= 1 for x in tensors_in(args))
        require(is_dense, f"{function.__name__} takes tensors whose last axis has a stride of 1")
        function(*args)

    return partial(launch_kernel, function.__name__, checked)


@_kernel
def softmax_sums(sums, logits, scale):
    largest = logits.amax(1).float()
    shifted = (logits - largest[:, None]) * scale
    sums.copy_(torch.stack([largest, shifted.exp().sum(1), (shifted * shifted.exp()).sum(1)], 1))


@_kernel
def logit_gradient(logits, scale, largest, constant, slope, at_target, targets):
    shifted = (logits - largest[:, None]) * scale
    grad = shifted.exp() * (constant[:, None] + slope[:, None] * shifted)
    logits.copy_(grad.scatter_add_(1, targets[:, None], at_target[:, None]))


@_kernel
def swiglu(output, gate, up):
    output.copy_(silu(gate.float()) * up)


@_kernel
def swiglu_gradient(gradients, grad, gate, up):
    gradients[0].copy_(torch.ops.aten.silu_backward(grad.float() * up, gate.float()))
    gradients[1].copy_(silu(gate.float()) * grad)


@_kernel
def rotary(output, heads, cos, sin, direction):
    half = cos.shape[1] // 2
    first, second, rest = heads.float().tensor_split([half, 2 * half], -1)
    cos, sin = cos[:, None, :half], direction * sin[:, None, :half]
    output.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1))

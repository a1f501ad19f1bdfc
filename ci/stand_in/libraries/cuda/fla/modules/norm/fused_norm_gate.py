"""The gated RMSNorm of flash-linear-attention 0.6."""

import torch
from fla.recordable import launch

from strict_device.kernels import kernel
from strict_device.state import require


def rms_norm_gated(x, g, weight, bias, activation="swish", *, eps=1e-6):
    require(bias is None and activation in ("silu", "swish"), "the stand-in has only SiLU's gate")
    require(x.shape == g.shape and weight.shape == x.shape[-1:], "the shapes agree")
    if torch.is_grad_enabled():
        return kernel(layer_norm_gated)(x, g, weight, eps)
    return launch(layer_norm_gated, x, x, g, weight, eps)


def layer_norm_gated(x, g, weight, eps):
    exact, gate = x.float(), g.float()
    normed = exact / (exact.square().mean(-1, keepdim=True) + eps).sqrt()
    return (normed * weight * gate * gate.sigmoid()).to(x.dtype)

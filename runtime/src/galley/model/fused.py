"""Puts a platform's fused kernels into a transformers model, instance by instance."""

import inspect
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from galley.model.source import SourceModel
from galley.platform import Platform

ROTATE = "apply_rotary_pos_emb"


def use_fused_kernels(
    model: nn.Module, source: SourceModel, platform: Platform, dtype: torch.dtype
) -> None:
    is_swiglu = source.text_config.get("hidden_act", "silu") == "silu"
    for name, module in model.named_modules():
        if type(module).__name__.endswith("RMSNorm") and platform.is_fused("norm", dtype):
            eps = getattr(module, "variance_epsilon", None) or module.eps
            offset = 1.0 - (source.tensors[f"{name}.weight"].fill or 0.0)  # a new norm scales by 1
            module.forward = partial(_norm, platform, module, eps, offset)
        elif hasattr(module, "gate_proj") and is_swiglu and platform.is_fused("swiglu", dtype):
            module.forward = partial(_feed_forward, platform, module)
        elif platform.is_fused("rotary", dtype):
            _rotate_with(platform, module)


def _norm(platform: Platform, module: Any, eps: Any, offset: float, hidden: Tensor) -> Tensor:
    return platform.rms_norm(hidden, module.weight, eps, offset)


def _feed_forward(platform: Platform, module: Any, hidden: Tensor) -> Tensor:
    output: Tensor = module.down_proj(
        platform.swiglu(module.gate_proj(hidden), module.up_proj(hidden))
    )
    return output


def _rotate_with(platform: Platform, module: nn.Module) -> None:
    """transformers calls a global function, which other models in this process must keep."""
    forward = inspect.unwrap(type(module).forward)
    if ROTATE not in forward.__code__.co_names:
        return

    def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        if torch.is_inference_mode_enabled():  # decoding pays for each call, and not for a copy
            both = platform.rotary(torch.cat([query, key], 1)[0].transpose(0, 1), cos[0], sin[0])
            return both.transpose(0, 1)[None].split_with_sizes([query.shape[1], key.shape[1]], 1)
        by_token = (heads[0].transpose(0, 1) for heads in (query, key))
        return tuple(platform.rotary(x, cos[0], sin[0]).transpose(0, 1)[None] for x in by_token)

    names = forward.__globals__ | {ROTATE: rotate}
    own = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    own.__kwdefaults__ = forward.__kwdefaults__
    module.forward = MethodType(own, module)

"""Puts a platform's fused kernels into a transformers model, instance by instance."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from galley.model.source import SourceModel
from galley.platform import Platform
from galley.platform.kernels import pointwise
from galley.platform.sampling import is_sampling

ROTATE = "apply_rotary_pos_emb"
PROBE_WIDTH, PROBE_TOKENS = 8, 3
Random = Callable[..., Tensor]


def use_fused_kernels(
    model: nn.Module, source: SourceModel, platform: Platform, dtype: torch.dtype
) -> None:
    """Swaps in fused kernels, but only where a probe shows that a module computes the same."""
    for name, module in model.named_modules():
        if type(module).__name__ in source.family.layers:
            continue
        if type(module).__name__.endswith("RMSNorm") and platform.is_fused("norm", dtype):
            eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
            if spec := source.tensors.get(f"{name}.weight"):
                offset = 1.0 - (spec.fill or 0.0)  # a new norm scales by 1
                if _agree(partial(_probe_norm, module, eps, offset)):
                    module.forward = partial(_norm, platform, module, eps, offset)
        elif hasattr(module, "gate_proj") and platform.is_fused("swiglu", dtype):
            if _agree(partial(_probe_feed_forward, module)):
                module.forward = partial(_feed_forward, platform, module)
        elif platform.is_fused("rotary", dtype):
            _rotate_with(platform, module)


def _agree(probe: Callable[[Random], tuple[Tensor, Tensor]]) -> bool:
    """True if the two results of `probe` match. A module that makes it raise is no match."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        return torch.allclose(*probe(random), rtol=1e-4, atol=1e-4)
    except Exception:
        return False


def _probe_norm(
    module: nn.Module, eps: Any, offset: float, random: Random
) -> tuple[Tensor, Tensor]:
    hidden, weight = random(PROBE_TOKENS, PROBE_WIDTH), random(PROBE_WIDTH)
    theirs = functional_call(module, {"weight": weight}, hidden)
    return theirs, pointwise.rms_norm(hidden, weight + offset, eps)


def _probe_feed_forward(module: nn.Module, random: Random) -> tuple[Tensor, Tensor]:
    hidden = random(1, PROBE_TOKENS, PROBE_WIDTH)
    weights = {f"{n}_proj.weight": random(PROBE_WIDTH, PROBE_WIDTH) for n in ("gate", "up", "down")}
    gate, up, down = weights.values()
    ours = pointwise.swiglu(hidden @ gate.T, hidden @ up.T) @ down.T
    return functional_call(module, weights, hidden), ours


def _probe_rotary(rotate: Any, random: Random) -> tuple[Tensor, Tensor]:
    heads = random(1, 2, PROBE_TOKENS, PROBE_WIDTH)
    cos, sin = random(2, 1, PROBE_TOKENS, PROBE_WIDTH // 2).tile(2)
    ours = pointwise.rotary(heads[0].transpose(0, 1), cos[0], sin[0])
    return rotate(heads, heads, cos, sin)[0][0].transpose(0, 1), ours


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
    if not _agree(partial(_probe_rotary, forward.__globals__.get(ROTATE))):
        return

    def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        if is_sampling():  # decoding pays for each call, and not for a copy
            both = platform.rotary(torch.cat([query, key], 1)[0].transpose(0, 1), cos[0], sin[0])
            return both.transpose(0, 1)[None].split_with_sizes([query.shape[1], key.shape[1]], 1)
        by_token = (heads[0].transpose(0, 1) for heads in (query, key))
        return tuple(platform.rotary(x, cos[0], sin[0]).transpose(0, 1)[None] for x in by_token)

    names = forward.__globals__ | {ROTATE: rotate}
    own = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    own.__kwdefaults__ = forward.__kwdefaults__
    module.forward = MethodType(own, module)

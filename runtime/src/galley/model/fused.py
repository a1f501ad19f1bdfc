"""Puts a platform's fused kernels into a transformers model, instance by instance."""

import copy
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from galley.model.source import SourceModel
from galley.packing.mixer import Mixer
from galley.platform import Platform
from galley.platform.kernels import pointwise
from galley.platform.kernels.recompute import recomputable
from galley.platform.sampling import is_sampling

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
        elif (
            hasattr(module, "q_proj")
            and platform.is_fused("rotary", dtype)
            and _agree(partial(_probe_attention, module))
        ):
            module.forward = partial(_attention, platform.rotary, module)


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


def _probe_attention(module: nn.Module, random: Random) -> tuple[Tensor, Tensor]:
    """Runs both forward passes with the module's real heads, on a narrow hidden state."""

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return scale * query * key.sum(1, keepdim=True) + value.sum(1, keepdim=True) + layer

    weights = {}
    for name, parameter in module.named_parameters():
        shape = list(parameter.shape)
        if name.startswith("o_proj."):
            shape[0] = PROBE_WIDTH
        elif len(shape) == 2:
            shape[1] = PROBE_WIDTH
        weights[name] = random(shape)
    ours: Any = copy.copy(module)
    ours.forward = partial(_attention, pointwise.rotary, ours)
    inputs = {
        "hidden_states": random(1, PROBE_TOKENS, PROBE_WIDTH),
        "position_embeddings": random(2, 1, PROBE_TOKENS, ours.head_dim // 2).tile(2).unbind(),
        "attention_mask": None,
        "mixer": SimpleNamespace(attend=attend),
    }
    run = partial(functional_call, parameter_and_buffer_dicts=weights, kwargs=inputs, args=())
    return run(module)[0], run(ours)[0]


def _norm(platform: Platform, module: Any, eps: Any, offset: float, hidden: Tensor) -> Tensor:
    return recomputable(partial(platform.rms_norm, eps=eps, offset=offset), hidden, module.weight)


def _feed_forward(platform: Platform, module: Any, hidden: Tensor) -> Tensor:
    output: Tensor = module.down_proj(
        recomputable(platform.swiglu, module.gate_proj(hidden), module.up_proj(hidden))
    )
    return output


def _attention(
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor],
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    mixer: Mixer,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Runs an attention module with our `rotary`, for which transformers offers no hook."""
    tokens, gate = hidden_states.shape[1], None
    query = module.q_proj(hidden_states)
    if module.q_proj.out_features == 2 * module.o_proj.in_features:  # each head has an output gate
        query, gate = query.view(tokens, -1, 2 * module.head_dim).chunk(2, -1)
    query, key, value = (
        heads.view(tokens, -1, module.head_dim)
        for heads in (query, module.k_proj(hidden_states), module.v_proj(hidden_states))
    )
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    cos, sin = (table[0] for table in position_embeddings)
    if is_sampling():  # in decoding, a second kernel call costs more than a copy
        both = rotary(torch.cat([query, key], 1), cos, sin)
        query, key = both.split_with_sizes([query.shape[1], key.shape[1]], 1)
    else:
        query, key = rotary(query, cos, sin), rotary(key, cos, sin)
    output = mixer.attend(module.layer_idx, query, key, value, module.scaling)
    output = output.reshape(1, tokens, -1).contiguous()
    if gate is not None:
        output = output * gate.reshape(1, tokens, -1).sigmoid()
    return module.o_proj(output), None

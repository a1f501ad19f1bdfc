"""Calls flash-linear-attention's Triton kernels for the parts of Gated DeltaNet."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd
from torch import Tensor

from galley.platform.kernels.convolution import initial_states
from galley.platform.kernels.recurrent import DecayWeights, delta_rule_by_level
from galley.platform.kernels.segments import Segments, Sequences

CHUNK_TOKENS = 64  # the library's default, in both the convolution and the delta rule


def convolution(
    row: Tensor,
    weight: Tensor,
    segments: Segments,
    silu: bool = False,
    initial: Tensor | None = None,
) -> Tensor:
    """Convolves all levels in one call, since a segment's state is only its ancestors' inputs."""
    if initial is None:
        initial = initial_states(row, weight.shape[1], segments)
    output: Tensor = causal_conv1d(
        row[None],
        weight,
        initial_state=initial,
        activation="silu" if silu else None,
        **_layout(segments.sequences),
    )[0]
    return output.squeeze(0)


def convolution_step(inputs: Tensor, weight: Tensor, state: Tensor, silu: bool = False) -> Tensor:
    activation = "silu" if silu else None
    output: Tensor = causal_conv1d_update(inputs, state, weight=weight, activation=activation)[0]
    return output


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    segments: Segments,
    decay_weights: DecayWeights | None = None,
    initial: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    on_level = partial(_on_level, decay_weights)
    return delta_rule_by_level(on_level, query, key, value, decay, beta, segments, initial)


def delta_rule_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor,
    decay_weights: DecayWeights | None = None,
) -> Tensor:
    """Calls the function under the library's public one, which cannot update a state in place."""
    q, k, v, g, b = (column[:, None].contiguous() for column in (query, key, value, decay, beta))
    output: Tensor = fused_recurrent_gated_delta_rule_fwd(
        q,
        k,
        v,
        g=g,
        beta=b,
        initial_state=state,
        inplace_final_state=True,
        **_options(key, decay_weights),
    )[0]
    return output.squeeze(1)


def gated_norm(hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    output: Tensor = rms_norm_gated(hidden, gate, weight, None, activation="silu", eps=eps)
    return output


def _on_level(
    decay_weights: DecayWeights | None,
    columns: Sequence[Tensor],
    sequences: Sequences,
    initial: Tensor | None,
    needs_states: bool,
) -> tuple[Tensor, Tensor | None]:
    query, key, value, decay, beta = (column[None] for column in columns)
    query, key, beta = (column.to(value.dtype) for column in (query, key, beta))
    output, states = chunk_gated_delta_rule(
        query,
        key,
        value,
        decay,
        beta,
        initial_state=initial,
        output_final_state=needs_states,
        use_gate_in_kernel=decay_weights is not None,
        **_options(key, decay_weights),
        **_layout(sequences),
    )
    return output.squeeze(0), states


def _options(key: Tensor, decay_weights: DecayWeights | None) -> dict[str, Any]:
    if decay_weights is None:
        return {"scale": 1.0}
    return {
        "scale": key.shape[-1] ** -0.5,
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "A_log": decay_weights.a_log,
        "dt_bias": decay_weights.dt_bias,
    }


def _layout(sequences: Sequences) -> dict[str, Tensor]:
    bounds = sequences.long_bounds
    count = sum(-(-length // CHUNK_TOKENS) for length in sequences.lengths)
    return {"cu_seqlens": bounds, "chunk_indices": _chunk_indices(bounds, count)}


@lru_cache(maxsize=32)  # by the tensor's identity, so that the layers of a pass share the result
def _chunk_indices(bounds: Tensor, count: int) -> Tensor:
    """Returns each chunk's sequence and its place there. The library would wait for the host."""
    with torch.inference_mode(False):  # a later pass may keep them for its gradient
        chunks = (bounds.diff() + CHUNK_TOKENS - 1) // CHUNK_TOKENS
        sequence = torch.repeat_interleave(chunks, output_size=count)
        first = (chunks.cumsum(0) - chunks)[sequence]
        return torch.stack([sequence, torch.arange(count, device=bounds.device) - first], 1)

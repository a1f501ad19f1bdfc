"""The delta rule of fla_npu, a token at a time."""

from itertools import pairwise

import torch

from torch_npu.operators import CALLS


def flash_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, *, cu_seqlens
):
    CALLS["fla_npu"] += 1
    if len({q.dtype, k.dtype, v.dtype}) > 1 or q.dtype == torch.float32:
        raise ValueError("q, k and v need one dtype, and not float32.")
    if len(q) != 1 or beta.ndim != 3:
        raise ValueError("With cu_seqlens, the batch is one row of [tokens, heads].")
    scale = k.shape[-1] ** -0.5 if scale is None else scale
    tokens = list(zip(*(column[0].float() for column in (q, k, v, g.exp(), beta)), strict=True))
    outputs, states = [], []
    for sequence, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = torch.zeros(*k.shape[2:], v.shape[-1])
        if initial_state is not None:
            state = initial_state[sequence].detach()  # the real backward pass leaves it out
        for query, key, value, decay, rate in tokens[start:end]:
            state = state * decay[:, None, None]
            write = rate[:, None] * (value - (key[..., None] * state).sum(1))
            state = state + key[..., None] * write[:, None]
            outputs.append(scale * (query[..., None] * state).sum(1))
        states.append(state)
    return torch.stack(outputs)[None].to(q.dtype), torch.stack(
        states
    ) if output_final_state else None

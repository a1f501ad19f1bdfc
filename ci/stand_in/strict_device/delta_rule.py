"""The gated delta rule over packed sequences, as transformers computes it without a kernel."""

import inspect
from itertools import pairwise

import torch
from torch import Tensor

from strict_device.state import require


def packed_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and each sequence's final state in float32."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    require(q.dtype == k.dtype == v.dtype != torch.float32, "q, k and v share a 16-bit dtype")
    require(len(q) == 1 and beta.shape == g.shape == v.shape[:3], "the batch is one packed row")
    require(k.shape[-1] <= 256, "a key head is at most 256 wide")
    bounds = cu_seqlens.tolist()
    require((bounds[0], bounds[-1]) == (0, q.shape[1]), "cu_seqlens spans the row")
    # transformers always applies the default scale.
    columns = [q.float() * (1 if scale is None else scale * q.shape[-1] ** 0.5), k, v, g, beta]
    rule, results = inspect.unwrap(torch_chunk_gated_delta_rule), []
    for n, (start, end) in enumerate(pairwise(bounds)):
        state = None if initial_state is None else initial_state[n : n + 1]
        own = (column[:, start:end].float() for column in columns)
        size = min(end - start, 64)
        results.append(rule(*own, chunk_size=size, initial_state=state, output_final_state=True))
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1).to(v.dtype), torch.cat(states)

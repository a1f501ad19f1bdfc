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


def with_options(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Does what flash-linear-attention does before the rule, where value heads may share a key."""
    require(g.shape[2] % k.shape[2] == 0, "each key head has as many value heads as the others")
    if use_qk_l2norm_in_kernel:
        q, k = (
            (x / (x.float().square().sum(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype)
            for x in (q, k)
        )
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid()
    if A_log is not None:
        g = -A_log.float().exp() * torch.nn.functional.softplus(g.float() + dt_bias)
    of_value_head = torch.arange(g.shape[2]) // (g.shape[2] // k.shape[2])
    return q[:, :, of_value_head], k[:, :, of_value_head], g, beta

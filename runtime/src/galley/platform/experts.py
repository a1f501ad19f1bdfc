"""A mixture of SwiGLU experts, one product for each expert that has tokens."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu


def sequential_experts(
    hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=len(down)).tolist()
    inputs = hidden.index_select(0, order // chosen.shape[1]).split(counts)
    outputs = []
    # Unbound once: indexing would give each expert a gradient the size of all of them.
    for rows, first, second in zip(inputs, gate_up.unbind(), down.unbind(), strict=True):
        if len(rows):
            gate, up = linear(rows, first).chunk(2, -1)
            outputs.append(linear(silu(gate) * up, second))
    by_token = torch.cat(outputs).index_select(0, order.argsort()).view(*chosen.shape, -1)
    return (by_token * weights[..., None].to(hidden.dtype)).sum(1)

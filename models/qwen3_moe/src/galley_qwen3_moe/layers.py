"""Implements the forward pass of the experts."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from galley.layers import Mixer


def sparse_experts(block: Any, hidden: Tensor, mixer: Mixer, layer: int) -> Tensor:
    router, experts = block.gate, block.experts
    # In bfloat16 many logits would tie, and sampler and trainer would choose different experts.
    logits = mixer.watch_router(layer, linear(hidden.float(), router.weight.float()), router.top_k)
    weights, chosen = logits.softmax(1).topk(router.top_k)
    if router.norm_topk_prob:
        weights = weights / weights.sum(1, keepdim=True)
    return mixer.experts(hidden, chosen, weights, experts.gate_up_proj, experts.down_proj)

"""Implements the forward pass of the experts."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from galley.layers import Mixer


def sparse_experts(block: Any, hidden: Tensor, mixer: Mixer, layer: int) -> Tensor:
    router, experts = block.gate, block.experts
    # In bfloat16 many logits would tie, and sampler and trainer would choose different experts.
    logits = linear(hidden.float(), router.weight.float())
    weights, chosen = mixer.route(layer, logits, router.top_k, normalize=router.norm_topk_prob)
    return mixer.experts(hidden, chosen, weights, experts.gate_up_proj, experts.down_proj)

"""Implements the forward passes of Gated DeltaNet and of the experts."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from galley.layers import Mixer


def gated_delta_net(module: Any, hidden: Tensor, mixer: Mixer, layer: int) -> Tensor:
    projections = (module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
    qkv, gate, beta, step = (projection(hidden) for projection in projections)
    conv, norm = module.conv1d.weight[:, 0], module.norm.weight
    mixed = mix_heads(module, conv, norm, qkv, gate, beta, step, mixer, layer)
    output: Tensor = module.out_proj(mixed)
    return output


def mix_heads(
    module: Any,
    conv_weight: Tensor,
    norm_weight: Tensor,
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    step: Tensor,
    mixer: Mixer,
    layer: int,
) -> Tensor:
    """Computes the layer between its input and output projections, for any number of heads."""
    output = mixer.gated_delta_net(
        layer,
        qkv,
        step,
        beta,
        conv_weight=conv_weight,
        a_log=module.A_log,
        dt_bias=module.dt_bias,
        key_dim=module.head_k_dim,
        value_dim=len(norm_weight),
    )
    gate = gate.reshape(output.shape)
    return mixer.gated_norm(output, gate, norm_weight, module.layer_norm_epsilon).flatten(1)


def sparse_experts(block: Any, hidden: Tensor, mixer: Mixer, layer: int) -> Tensor:
    """Adds each token's routed experts to the shared one, which has a gate of its own."""
    router, experts = block.gate, block.experts
    # In bfloat16 many logits would tie, and sampler and trainer would choose different experts.
    logits = linear(hidden.float(), router.weight.float())
    weights, chosen = mixer.route(layer, logits, router.top_k, normalize=True)
    routed = mixer.experts(hidden, chosen, weights, experts.gate_up_proj, experts.down_proj)
    shared: Tensor = block.shared_expert_gate(hidden).sigmoid() * block.shared_expert(hidden)
    return routed + shared

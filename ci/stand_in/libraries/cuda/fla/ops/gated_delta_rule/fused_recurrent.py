"""The delta rule of flash-linear-attention 0.6 for decoding, as transformers computes it."""

import inspect

from fla.recordable import launch

from strict_device.delta_rule import with_options
from strict_device.state import require


def fused_recurrent_gated_delta_rule_fwd(
    q, k, v, *, g, beta, scale, initial_state, inplace_final_state, **options
):
    require(inplace_final_state, "the stand-in only updates a state in place")
    tensors = (q, k, v, g, beta, initial_state)
    require(all(x.is_contiguous() for x in tensors), "the kernel takes no strides")
    return launch(fused_recurrent_gated_delta_rule, v, *tensors, scale, **options), initial_state


def fused_recurrent_gated_delta_rule(q, k, v, g, beta, state, scale, **options):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    q, k, g, beta = with_options(q.float(), k.float(), g, beta.float(), **options)
    q = q * scale * q.shape[-1] ** 0.5  # transformers always applies the default scale
    output, final = inspect.unwrap(torch_recurrent_gated_delta_rule)(
        q, k, v.float(), g, beta, initial_state=state, output_final_state=True
    )
    state.copy_(final)
    return output.to(v.dtype)

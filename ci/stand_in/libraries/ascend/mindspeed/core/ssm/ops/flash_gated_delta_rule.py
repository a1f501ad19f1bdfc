"""The delta rule of fla_npu, as MindSpeed calls it."""

from strict_device.delta_rule import packed_delta_rule
from strict_device.kernels import kernel
from strict_device.state import require


@kernel
def flash_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, *, cu_seqlens
):
    require(k.shape[-1] == 128 and v.shape[-1] in (128, 256), "keys of 128, values of 128 or 256")
    if initial_state is not None:
        initial_state = initial_state.detach()  # the real backward pass leaves it out
    output, states = packed_delta_rule(q, k, v, g, beta, scale, initial_state, cu_seqlens)
    return output, states if output_final_state else None

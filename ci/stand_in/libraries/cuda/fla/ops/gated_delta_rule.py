"""The delta rule of flash-linear-attention 0.6, with the host waits of its index cache."""

from collections import deque

from strict_device.delta_rule import packed_delta_rule
from strict_device.kernels import kernel
from strict_device.waits import wait

_indexed = deque(maxlen=4)


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    *,
    cu_seqlens,
    cu_seqlens_cpu=None,
):
    # It knows the bounds of recent calls by identity, and never those made in inference mode.
    if cu_seqlens.is_inference() or not any(cu_seqlens is bounds for bounds in _indexed):
        wait("download" if cu_seqlens_cpu is None else "upload")
        _indexed.append(cu_seqlens)
    output, states = _rule(q, k, v, g, beta, scale, initial_state, cu_seqlens)
    return output, states if output_final_state else None


_rule = kernel(packed_delta_rule)

"""The delta rule of flash-linear-attention 0.6, with the host wait of its chunk indices."""

from itertools import pairwise

import torch

from strict_device.delta_rule import packed_delta_rule, with_options
from strict_device.kernels import kernel
from strict_device.state import require, unchecked
from strict_device.waits import wait


def check_chunks(cu_seqlens, chunk_indices):
    """Without these indices the library makes its own, by way of the host."""
    if chunk_indices is None:
        wait("download")
        return
    with unchecked():
        bounds = enumerate(pairwise(cu_seqlens.tolist()))
        expected = [[n, i] for n, (start, end) in bounds for i in range(-((start - end) // 64))]
        require(chunk_indices.tolist() == expected, "chunk_indices lists each chunk of 64 tokens")
        require(chunk_indices.is_contiguous(), "chunk_indices is contiguous")
    if torch.is_grad_enabled():
        require(not chunk_indices.is_inference(), "a backward pass keeps no inference tensor")


def chunk_gated_delta_rule(*columns, cu_seqlens, chunk_indices=None, **options):
    check_chunks(cu_seqlens, chunk_indices)
    return chunk_gated_delta_rule_kernels(*columns, cu_seqlens, chunk_indices, **options)


@kernel
def chunk_gated_delta_rule_kernels(
    q,
    k,
    v,
    g,
    beta,
    cu_seqlens,
    chunk_indices,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_gate_in_kernel=False,
    **options,
):
    require(use_gate_in_kernel == ("A_log" in options), "A_log comes with use_gate_in_kernel")
    q, k, g, beta = with_options(q, k, g, beta, **options)
    output, states = packed_delta_rule(q, k, v, g, beta, scale, initial_state, cu_seqlens)
    return output, states if output_final_state else None

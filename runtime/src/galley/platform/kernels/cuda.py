"""Calls the fused kernels of torch and flash-linear-attention on NVIDIA GPUs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from galley.platform.kernels.attention import TreeAttention
from galley.platform.kernels.experts import sequential_linear
from galley.platform.kernels.segments import AttentionPart
from galley.platform.kernels.table import Kernel, Missing

AMPERE = 8
ALIGNMENT_BYTES = 16
RECURRENT = ("convolution", "convolution step", "delta rule", "delta rule step", "gated norm")


def cuda_kernels(dtype: torch.dtype, generation: int) -> dict[str, Kernel | Missing]:
    kernels: dict[str, Kernel | Missing] = {
        "attention": Kernel("variable-length flash attention", FlashAttention()),
        **_recurrent_kernels(),
        "experts": Kernel("grouped GEMM", grouped_linear),
        "norm": Kernel("torch's fused RMSNorm", fused_norm),
        **_own_triton_kernels(generation),
    }
    if dtype != torch.bfloat16 or generation < AMPERE:
        unfit = Missing("the fused kernel needs bfloat16, on Ampere or later")
        kernels |= dict.fromkeys(("attention", "experts", *RECURRENT), unfit)
    return kernels


def _own_triton_kernels(generation: int) -> dict[str, Kernel | Missing]:
    operations = ("head", "rotary", "swiglu")
    if generation < AMPERE:
        return dict.fromkeys(operations, Missing("Triton needs Ampere or later"))
    try:
        from galley.platform.kernels.triton_operations import TritonHead, rotary, swiglu
    except ImportError as error:
        return dict.fromkeys(operations, Missing(f"pip install triton ({error})"))
    return {
        "head": Kernel("cuBLAS and Triton, in chunks", TritonHead(), is_triton=True),
        "rotary": Kernel("Triton", rotary, is_triton=True),
        "swiglu": Kernel("Triton", swiglu, is_triton=True),
    }


class FlashAttention(TreeAttention):
    """Calls the operators under torch's `varlen_attn`, whose log-sum-exp has no gradient."""

    def forward(
        self, part: AttentionPart, scale: float, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, *_flash_arguments(part), False, scale=scale
        )
        return output, log_sum.T

    def backward(
        self, part: AttentionPart, scale: float, rows: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        *heads, log_sum = rows
        seed, unused = log_sum.new_empty(2, dtype=torch.uint64), log_sum.new_empty(0)  # no dropout
        gradients: Sequence[Tensor] = torch.ops.aten._flash_attention_backward(
            *heads, log_sum.T.contiguous(), *_flash_arguments(part), seed, unused, scale=scale
        )
        return gradients


def _flash_arguments(part: AttentionPart) -> tuple[Tensor, Tensor, int, int, float, bool]:
    queries, keys = part.queries, part.keys
    # With one query in each sequence, the kernel would take its decoding path and regroup heads.
    most_queries = max(2, *queries.lengths)
    return queries.bounds, keys.bounds, most_queries, max(keys.lengths), 0.0, part.is_causal


def fused_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return nn.functional.rms_norm(hidden, weight.shape, weight, eps)


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    if not len(rows):
        return sequential_linear(rows, weights, counts)
    multiple = ALIGNMENT_BYTES // rows.itemsize
    more_outputs, more_inputs = (-width % multiple for width in weights.shape[1:])
    if more_outputs or more_inputs:  # as for a LoRA rank of 4. A CUDA graph could not hold a loop.
        padded = nn.functional.pad(weights, (0, more_inputs, 0, more_outputs))
        product = grouped_linear(nn.functional.pad(rows, (0, more_inputs)), padded, counts)
        return product[:, : weights.shape[1]]
    ends = counts.to(rows.device).cumsum(0, dtype=torch.int32)
    return nn.functional.grouped_mm(rows, weights.mT, offs=ends)


def _recurrent_kernels() -> dict[str, Kernel | Missing]:
    try:
        from galley.platform.kernels import cuda_recurrent
    except ImportError as error:
        return dict.fromkeys(RECURRENT, Missing(f"pip install -U flash-linear-attention ({error})"))
    functions: dict[str, Callable[..., object]] = {
        "convolution": cuda_recurrent.convolution,
        "convolution step": cuda_recurrent.convolution_step,
        "delta rule": cuda_recurrent.delta_rule,
        "delta rule step": cuda_recurrent.delta_rule_step,
        "gated norm": cuda_recurrent.gated_norm,
    }
    return {
        operation: Kernel("flash-linear-attention", function, is_triton=True)
        for operation, function in functions.items()
    }

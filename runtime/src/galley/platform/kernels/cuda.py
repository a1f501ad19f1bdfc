"""Calls the fused kernels of torch and flash-linear-attention on NVIDIA GPUs."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import varlen

from galley.platform.kernels import pointwise
from galley.platform.kernels.experts import sequential_linear
from galley.platform.kernels.segments import Segments, Sequences
from galley.platform.kernels.table import Kernel, Missing

AMPERE = 8
ALIGNMENT_BYTES = 16
CAUSAL_WINDOW = (-1, 0)  # where keys outnumber queries, it is aligned with their ends


def cuda_kernels(dtype: torch.dtype, generation: int) -> dict[str, Kernel | Missing]:
    kernels: dict[str, Kernel | Missing] = {
        "attention": Kernel("variable-length flash attention", flash_attention),
        "delta rule": _delta_rule_kernel(),
        "experts": Kernel("grouped GEMM", grouped_linear),
        "norm": Kernel("torch's fused RMSNorm", fused_norm),
        "rotary": Kernel("compiled", torch.compile(pointwise.rotary, dynamic=True)),
        "swiglu": Kernel("compiled", torch.compile(pointwise.swiglu, dynamic=True)),
    }
    if "window_size" not in inspect.signature(varlen.varlen_attn).parameters:
        kernels["attention"] = Missing("flash attention needs torch 2.11")
    if not find_spec("triton"):
        kernels |= dict.fromkeys(("rotary", "swiglu"), Missing("compiling needs triton"))
    if dtype != torch.bfloat16 or generation < AMPERE:
        unfit = Missing("the fused kernel needs bfloat16, on Ampere or later")
        kernels |= dict.fromkeys(("attention", "delta rule", "experts"), unfit)
    return kernels


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    own, seen = segments.own, segments.with_parents
    key, value = seen.gather(key), seen.gather(value)
    options: dict[str, Any] = {"scale": scale, "window_size": CAUSAL_WINDOW}
    if "enable_gqa" in (varlen.varlen_attn.__kwdefaults__ or {}):
        options["enable_gqa"] = True
    else:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    output = varlen.varlen_attn(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        own.bounds,
        seen.bounds,
        max(own.lengths),
        max(seen.lengths),
        **options,
    )
    assert isinstance(output, Tensor)
    return output


def fused_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return nn.functional.rms_norm(hidden, weight.shape, weight, eps)


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    is_aligned = all(width * rows.itemsize % ALIGNMENT_BYTES == 0 for width in weights.shape[1:])
    if not (len(rows) and is_aligned):
        return sequential_linear(rows, weights, counts)
    ends = counts.to(rows.device).cumsum(0, dtype=torch.int32)
    return nn.functional.grouped_mm(rows, weights.mT, offs=ends)


def _delta_rule_kernel() -> Kernel | Missing:
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError as error:
        return Missing(f"pip install flash-linear-attention ({error})")
    return Kernel("flash-linear-attention", partial(fused_delta_rule, chunk_gated_delta_rule))


def fused_delta_rule(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    segments: Segments,
) -> tuple[Tensor, Tensor]:
    """Runs the parents in one call, and then their children from the parents' final states."""
    columns = (query.to(value.dtype), key.to(value.dtype), value, log_decay, beta.to(value.dtype))
    roots, children = segments.roots, segments.children

    def run(sequences: Sequences, **options: Any) -> tuple[Tensor, Tensor]:
        on_device, on_host = sequences.long_bounds
        rows = (sequences.gather(column)[None] for column in columns)
        return kernel(*rows, scale=1.0, cu_seqlens=on_device, cu_seqlens_cpu=on_host, **options)

    output, states = run(roots, output_final_state=True)
    if not children.lengths:
        return output[0], states
    continued, _ = run(children, initial_state=states.index_select(0, segments.parents_among_roots))
    order = torch.cat([roots.tokens, children.tokens]).argsort()
    return torch.cat([output[0], continued[0]]).index_select(0, order), states

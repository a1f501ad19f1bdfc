"""Calls torch_npu's fused operators, in the forms that their documentation allows."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import torch_npu
from galley.platform.kernels.experts import sequential_linear
from galley.platform.kernels.recurrent import packed_delta_rule
from galley.platform.kernels.segments import Segments
from galley.platform.kernels.table import Kernel, Missing

# These are npu_fusion_attention's sparse modes, and the limits of one variable-length call.
WHOLE_MASK, BOTTOM_RIGHT_CAUSAL = 1, 3
MAX_SEQUENCES, MAX_TOKENS = 1000, 10**6
CAUSAL_MASK_SIZE = 2048
DELTA_WIDTH = 128  # fla_npu takes keys of this width, and values of it or of twice it
BY_ROWS, BY_INNER_AXIS = 0, 2


def ascend_kernels(dtype: torch.dtype) -> dict[str, Kernel | Missing]:
    return {
        "attention": Kernel("npu_fusion_attention", fusion_attention),
        "delta rule": _delta_rule_kernel(dtype),
        "experts": Kernel("npu_grouped_matmul", grouped_linear),
        "norm": Kernel("npu_rms_norm", rms_norm),
        "rotary": Kernel("npu_rotary_mul", rotary),
        "swiglu": Kernel("npu_swiglu", swiglu),
    }


def fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    attend = partial(torch_npu.npu_fusion_attention, head_num=query.shape[1], scale=scale)
    if segments.padding is not None:
        rows = (x.unflatten(0, (len(segments.lengths), -1)) for x in (query, key, value))
        mask = padded_mask(segments)
        padded: Tensor = attend(
            *rows, input_layout="BSND", atten_mask=mask, sparse_mode=WHOLE_MASK
        )[0]
        return padded.flatten(0, 1)
    seen = segments.with_parents
    parts = list(_within_limits(seen.lengths))
    queries = query.split([sum(segments.lengths[part]) for part in parts])
    keys, values = (
        seen.gather(x).split([sum(seen.lengths[p]) for p in parts]) for x in (key, value)
    )
    outputs = [
        attend(
            *heads,
            input_layout="TND",
            atten_mask=_causal_mask(query.device),  # with no mask it ignores the mode
            actual_seq_qlen=list(accumulate(segments.lengths[part])),
            actual_seq_kvlen=list(accumulate(seen.lengths[part])),
            sparse_mode=BOTTOM_RIGHT_CAUSAL,
        )[0]
        for part, *heads in zip(parts, queries, keys, values, strict=True)
    ]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def padded_mask(segments: Segments) -> Tensor:
    """Returns a [B, 1, S, S] mask that is True where the key follows the query or is padding.

    A padding query still sees the real keys: the operator is wrong on rows that see nothing.
    """
    places = torch.arange(segments.lengths[0], device=segments.device)
    real_lengths = len(places) - torch.tensor(segments.padding, device=segments.device)
    return (places > places[:, None]) | (places >= real_lengths.view(-1, 1, 1, 1))


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """Returns the one fixed mask that the causal modes take at any length."""
    with torch.inference_mode(False):  # the sampler may be first to ask, and training saves it
        return torch.ones(CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE, dtype=torch.bool).triu(1).to(device)


def _within_limits(lengths: tuple[int, ...]) -> Iterator[slice]:
    first = tokens = 0
    for index, length in enumerate(lengths):
        if index - first == MAX_SEQUENCES or (tokens and tokens + length > MAX_TOKENS):
            yield slice(first, index)
            first, tokens = index, 0
        tokens += length
    yield slice(first, len(lengths))


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed: Tensor = torch_npu.npu_rms_norm(hidden, weight, epsilon=eps)[0]
    return normed


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    output: Tensor = torch_npu.npu_swiglu(gate if up is None else torch.cat([gate, up], -1), dim=-1)
    return output


def rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the tokens as a batch of one, since the operator limits the batch, not the length."""
    to_rotate, unrotated = heads.tensor_split([cos.shape[-1]], -1)
    rotated: Tensor = torch_npu.npu_rotary_mul(
        to_rotate[None], cos[None, :, None], sin[None, :, None]
    )[0]
    return torch.cat([rotated, unrotated], -1) if unrotated.shape[-1] else rotated


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    if not len(rows):
        return sequential_linear(rows, weights, counts)
    output: Tensor = _GroupedLinear.apply(rows, weights, counts.to(rows.device).long().cumsum(0))
    return output


class _GroupedLinear(torch.autograd.Function):
    """Adds a backward pass to npu_grouped_matmul, which has none."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)
        return _grouped(rows, weights.mT, ends, BY_ROWS)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (rows, weights, ends), grad = ctx.saved_tensors, grad.contiguous()
        of_weights = _grouped(grad.T, rows.contiguous(), ends, BY_INNER_AXIS)
        return _grouped(grad, weights, ends, BY_ROWS), of_weights, None


def _grouped(left: Tensor, right: Tensor, ends: Tensor, axis: int) -> Tensor:
    product: Tensor = torch_npu.npu_grouped_matmul(
        [left], [right], group_list=ends, split_item=3, group_type=axis, group_list_type=0
    )[0]
    return product


def _delta_rule_kernel(dtype: torch.dtype) -> Kernel | Missing:
    if find_spec("fla_npu") is None:
        return Missing("fla_npu is not installed; ci/stacks/install-fla-npu builds it")
    if dtype == torch.float32:
        return Missing("fla_npu has no float32")
    try:
        from mindspeed.core.ssm.ops.flash_gated_delta_rule import flash_gated_delta_rule
    except ImportError as error:
        return Missing(f"fla_npu is called through MindSpeed and triton-ascend ({error})")
    return Kernel("fla_npu", partial(delta_rule, flash_gated_delta_rule))


def delta_rule(
    kernel: Callable[..., tuple[Tensor, Tensor | None]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    segments: Segments,
) -> tuple[Tensor, Tensor | None]:
    """Recomputes the parent before each segment, since an initial state would get no gradient."""
    key_width, value_width = key.shape[-1], value.shape[-1]
    if key_width > DELTA_WIDTH or value_width > 2 * DELTA_WIDTH:
        return packed_delta_rule(query, key, value, log_decay, beta, segments)
    # The narrow heads of a trimmed model are padded with zeros, which change no other column.
    heads = (x.to(value.dtype) for x in (query, key, value))
    widened = (
        pad(x, (0, -x.shape[-1] % DELTA_WIDTH)) if x.shape[-1] % DELTA_WIDTH else x for x in heads
    )
    columns = (*widened, log_decay, beta.to(value.dtype))
    seen, gives_states = segments.with_parents, not segments.children.lengths
    bounds, _ = seen.long_bounds
    output, states = kernel(
        *(seen.gather(column)[None] for column in columns),
        scale=1.0,
        output_final_state=gives_states and not torch.is_grad_enabled(),
        cu_seqlens=bounds,
    )
    inherited = bounds[segments.of_token]
    own = output[0, ..., :value_width].index_select(0, inherited + segments.positions)
    return own, None if states is None else states[..., :key_width, :value_width]

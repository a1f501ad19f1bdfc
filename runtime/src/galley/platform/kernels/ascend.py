"""Calls torch_npu's fused operators, in the forms that their documentation allows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import torch_npu
from galley.platform.kernels.attention import TreeAttention
from galley.platform.kernels.experts import sequential_linear
from galley.platform.kernels.recurrent import (
    L2_EPSILON,
    DecayWeights,
    LevelKernel,
    blocked_delta_rule,
    delta_rule_by_level,
    prepared_columns,
)
from galley.platform.kernels.segments import AttentionPart, Segments, Sequences
from galley.platform.kernels.state_tokens import StateTokens
from galley.platform.kernels.table import Kernel, Missing
from galley.platform.transfers import upload

# These are npu_fusion_attention's sparse modes, and the limits of one variable-length call.
WHOLE_MASK, BOTTOM_RIGHT_CAUSAL = 1, 3
MAX_SEQUENCES, MAX_TOKENS = 1000, 10**6
CAUSAL_MASK_SIZE = 2048
STATISTIC_COPIES = 8  # it holds each maximum and sum of the softmax this many times
DELTA_WIDTH = 128  # fla_npu takes keys of this width, and values of it or of twice it
BY_ROWS, BY_INNER_AXIS = 0, 2


def ascend_kernels(dtype: torch.dtype) -> dict[str, Kernel | Missing]:
    kernels: dict[str, Kernel | Missing] = {
        "attention": Kernel("npu_fusion_attention", FusionAttention()),
        **_recurrent_kernels(dtype),
        "experts": Kernel("npu_grouped_matmul", grouped_linear),
        "gated norm": Kernel("npu_rms_norm and npu_swiglu", gated_norm),
        "norm": Kernel("npu_rms_norm", rms_norm),
        "rotary": Kernel("npu_rotary_mul", rotary),
        "swiglu": Kernel("npu_swiglu", swiglu),
    }
    if dtype == torch.bfloat16:  # these two are documented for no other dtype
        kernels["permute"] = Kernel("npu_moe_token_permute", torch_npu.npu_moe_token_permute)
        kernels["unpermute"] = Kernel("npu_moe_token_unpermute", unpermute)
    return kernels


class FusionAttention(TreeAttention):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        if segments.padding is None:
            return super().__call__(query, key, value, segments, scale)
        padded: Tensor = torch_npu.npu_fusion_attention(
            *(x.unflatten(0, (len(segments.lengths), -1)) for x in (query, key, value)),
            head_num=query.shape[1],
            scale=scale,
            input_layout="BSND",
            atten_mask=padded_mask(segments),
            sparse_mode=WHOLE_MASK,
        )[0]
        return padded.flatten(0, 1)

    def forward(
        self, part: AttentionPart, scale: float, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        output, most, total = _joined(
            torch_npu.npu_fusion_attention(
                query[own], key[seen], value[seen], query.shape[1], scale=scale, **options
            )
            for own, seen, options in _calls(part)
        )
        return output, most[..., 0] + total[..., 0].log()

    def backward(
        self, part: AttentionPart, scale: float, rows: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        grad, query, key, value, output, log_sum = rows
        # Its weights are exp(score - max) / sum, so with a sum of 1 the max is the log-sum-exp.
        most = log_sum[..., None].expand(-1, -1, STATISTIC_COPIES).contiguous()
        return _joined(
            torch_npu.npu_fusion_attention_grad(
                query[own],
                key[seen],
                value[seen],
                grad[own],
                query.shape[1],
                softmax_max=most[own],
                softmax_sum=torch.ones_like(most[own]),
                attention_in=output[own],
                scale_value=scale,
                **options,
            )
            for own, seen, options in _calls(part)
        )


def _calls(part: AttentionPart) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Yields the queries, the keys and the options of each call that the operator's limits need."""
    queries, keys = part.queries.lengths, part.keys.lengths
    # By default the softmax's statistics would come head by head within each sequence.
    options: dict[str, Any] = {"input_layout": "TND", "softmax_layout": "TND"}
    if part.is_causal:  # with no mask it ignores the mode
        options |= {
            "atten_mask": _causal_mask(part.keys.device),
            "sparse_mode": BOTTOM_RIGHT_CAUSAL,
        }
    for run in _within_limits(list(map(max, queries, keys))):
        own, seen = (slice(sum(n[: run.start]), sum(n[: run.stop])) for n in (queries, keys))
        own_ends, seen_ends = (list(accumulate(n[run])) for n in (queries, keys))
        yield own, seen, options | {"actual_seq_qlen": own_ends, "actual_seq_kvlen": seen_ends}


def _joined(results: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    """Joins the first three results of several calls."""
    columns = zip(*(result[:3] for result in results), strict=True)
    return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in columns]


def padded_mask(segments: Segments) -> Tensor:
    """Returns a [B, 1, S, S] mask that is True where the key follows the query or is padding.

    A padding query still sees the real keys: the operator is wrong on rows that see nothing.
    """
    places = torch.arange(segments.lengths[0], device=segments.device)
    real_lengths = len(places) - upload(torch.tensor(segments.padding), segments.device)
    return (places > places[:, None]) | (places >= real_lengths.view(-1, 1, 1, 1))


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """Returns the one fixed mask that the causal modes take at any length."""
    with torch.inference_mode(False):  # the sampler may be first to ask, and training saves it
        return torch.ones(CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE, dtype=torch.bool).triu(1).to(device)


def _within_limits(lengths: Sequence[int]) -> Iterator[slice]:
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


def gated_norm(hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return swiglu(gate, rms_norm(hidden, weight.to(hidden.dtype), eps))


def l2_normalized(heads: Tensor, scale: float) -> Tensor:
    """Calls RMSNorm, which differs from the L2 norm only by the root of the width."""
    width = heads.shape[-1]
    return rms_norm(heads, heads.new_full((width,), scale * width**-0.5), L2_EPSILON / width)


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


def unpermute(rows: Tensor, weights: Tensor, places: Tensor) -> Tensor:
    tokens: Tensor = torch_npu.npu_moe_token_unpermute(rows, places.int(), probs=weights)
    return tokens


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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (rows, weights, ends), grad, of_weights = ctx.saved_tensors, grad.contiguous(), None
        if ctx.needs_input_grad[1]:
            of_weights = _grouped(grad.T, rows.contiguous(), ends, BY_INNER_AXIS)
        return _grouped(grad, weights, ends, BY_ROWS), of_weights, None


def _grouped(left: Tensor, right: Tensor, ends: Tensor, axis: int) -> Tensor:
    product: Tensor = torch_npu.npu_grouped_matmul(
        [left], [right], group_list=ends, split_item=3, group_type=axis, group_list_type=0
    )[0]
    return product


def _recurrent_kernels(dtype: torch.dtype) -> dict[str, Kernel | Missing]:
    operations = ("convolution", "delta rule")
    if find_spec("fla_npu") is None:
        absent = Missing("fla_npu is not installed; ci/stacks/install-fla-npu builds it")
        return dict.fromkeys(operations, absent)
    if dtype == torch.float32:
        return dict.fromkeys(operations, Missing("fla_npu has no float32"))
    return {"convolution": _convolution_kernel(), "delta rule": _delta_rule_kernel()}


def _convolution_kernel() -> Kernel | Missing:
    try:
        from galley.platform.kernels.ascend_convolution import convolution
    except ImportError as error:
        return Missing(f"ci/stacks/install-fla-npu builds an fla_npu that has it ({error})")
    return Kernel("fla_npu", convolution)


def _delta_rule_kernel() -> Kernel | Missing:
    try:
        from mindspeed.core.ssm.ops.flash_gated_delta_rule import flash_gated_delta_rule
    except ImportError as error:
        return Missing(f"fla_npu is called through MindSpeed and triton-ascend ({error})")
    return Kernel(
        "fla_npu", partial(delta_rule, partial(_on_level, flash_gated_delta_rule)), is_triton=True
    )


def delta_rule(
    on_level: LevelKernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    segments: Segments,
    decay_weights: DecayWeights | None = None,
    initial: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Goes level by level, unless repeating the prefixes takes fewer tokens than their states."""
    columns = prepared_columns((query, key, value, decay, beta), decay_weights, l2_normalized)
    (query, key, value, decay, beta), lengths = columns, segments.lengths
    parents = [parent for parent in segments.parents if parent is not None]
    with_states = sum(lengths) + key.shape[-1] * (len(parents) + len(set(parents)))
    if with_states <= sum(lengths[index] for path in segments.leaf_paths for index in path):
        return delta_rule_by_level(on_level, query, key, value, decay, beta, segments, initial)
    row, copied, places = segments.unshared
    repeated = [column.index_select(0, copied) for column in columns]
    output, _ = on_level(repeated, row.levels[0].sequences, None, False)
    return output.index_select(0, places), None


def _on_level(
    kernel: Callable[..., tuple[Tensor, Tensor | None]],
    columns: Sequence[Tensor],
    sequences: Sequences,
    initial: Tensor | None,
    needs_states: bool,
) -> tuple[Tensor, Tensor | None]:
    """Passes states as extra tokens, since the kernel computes no gradient for a state."""
    query, key, value, log_decay, beta = columns
    key_width, value_width = key.shape[-1], value.shape[-1]
    if key_width > DELTA_WIDTH or value_width > 2 * DELTA_WIDTH:
        return blocked_delta_rule(columns, sequences, initial, needs_states)
    row = StateTokens(
        [query.to(value.dtype), key.to(value.dtype), value, log_decay, beta.to(value.dtype)],
        sequences,
        initial,
        reads_states=needs_states and torch.is_grad_enabled(),
    )
    # The narrow heads of a trimmed model are padded with zeros, which change no other column.
    widened = (
        pad(x, (0, -x.shape[-1] % DELTA_WIDTH)) if x.shape[-1] % DELTA_WIDTH else x
        for x in row.columns[:3]
    )
    output, states = kernel(
        *(column[None] for column in (*widened, *row.columns[3:])),
        scale=1.0,
        output_final_state=needs_states and not torch.is_grad_enabled(),
        cu_seqlens=row.bounds,
    )
    output, read = row.results(output[0, ..., :value_width])
    return output, read if states is None else states[..., :key_width, :value_width]

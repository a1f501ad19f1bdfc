"""Computes packed attention without a mask or a copy of a prompt's keys for each answer.

Every segment attends causally to itself. All the children of a parent then attend to it in one
call, and the two results are weighed by their log-sum-exps.
"""

from typing import Any

import torch
from torch import Tensor

from galley.platform.kernels.attention import blocked_attention
from galley.platform.kernels.segments import Segments

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def split_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    if value.shape[-1] != query.shape[-1]:  # torch's flash kernel refuses this
        return blocked_attention(query, key, value, segments, scale)
    inputs = (heads.contiguous() for heads in (query, key, value))
    output: Tensor = _SplitAttention.apply(*inputs, segments, scale)
    return output


def _by_head(*rectangles: Tensor) -> list[Tensor]:
    """Swaps the tokens and the heads of [segments, tokens, heads, ...]."""
    return [rectangle.transpose(1, 2) for rectangle in rectangles]


class _SplitAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        by_block = []
        for block in segments.blocks:
            inputs = _by_head(*map(block.own.gather, (query, key, value)))
            by_block.append(_by_head(*_forward(*inputs, 0.0, True, scale=scale)))
        output, log_sum = (segments.join(list(parts)) for parts in zip(*by_block, strict=True))
        for parent, children in segments.parent_child_spans:
            inputs = _by_head(query[None, children], key[None, parent], value[None, parent])
            on_parent, parent_log_sum = (t[0] for t in _by_head(*_forward(*inputs, scale=scale)))
            share = (parent_log_sum - log_sum[children]).sigmoid_()
            output[children].lerp_(on_parent, share[..., None])
            log_sum[children] = torch.logaddexp(log_sum[children], parent_log_sum)
        ctx.save_for_backward(query, key, value, output, log_sum)
        ctx.segments, ctx.scale = segments, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Runs the kernel on each part of the keys, with the merged output and log-sum-exp."""
        query, key, value, output, log_sum = saved = ctx.saved_tensors
        grad, segments, by_block = grad.contiguous(), ctx.segments, []
        for own in (block.own for block in segments.blocks):
            real_grad = own.gather(grad).mul_(own.real[..., None, None])
            inputs = _by_head(real_grad, *map(own.gather, saved))
            by_block.append(_by_head(*_backward(*inputs, 0.0, True, scale=ctx.scale)))
        totals = [segments.join(list(parts)) for parts in zip(*by_block, strict=True)]
        for parent, children in segments.parent_child_spans:
            spans = (children, children, parent, parent, children, children)
            rows = (grad, query, key, value, output, log_sum)
            inputs = _by_head(*(row[None, span] for row, span in zip(rows, spans, strict=True)))
            parts = _by_head(*_backward(*inputs, 0.0, False, scale=ctx.scale))
            for total, span, part in zip(totals, spans[1:4], parts, strict=True):
                total[span] += part[0]
        return *totals, None, None

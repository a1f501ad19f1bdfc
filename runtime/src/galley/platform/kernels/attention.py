"""Computes attention over a prefix tree, with one kernel call a level and no copy for each child.

Each part of `Segments.attention_parts` gives a softmax over some of a token's keys. The results
are weighed by their log-sum-exps. Given the merged output and log-sum-exp, a flash attention
kernel's backward pass on a part returns that part's exact share of the gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from galley.platform.kernels.segments import AttentionPart, Segments


class TreeAttention(ABC):
    """A platform's attention implements the two passes over one part. Heads come after tokens."""

    @abstractmethod
    def forward(
        self, part: AttentionPart, scale: float, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and its float32 log-sum-exp as [tokens, heads]."""

    @abstractmethod
    def backward(
        self, part: AttentionPart, scale: float, rows: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Returns the gradients of the query, the key and the value.

        `rows` are the output's gradient, the query, key and value, the output and its log-sum-exp.
        """

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        heads = (x.contiguous() for x in (query, key, value))
        output: Tensor = _Merged.apply(*heads, self, segments.attention_parts, scale)
        return output


class _Merged(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel: TreeAttention,
        parts: list[AttentionPart],
        scale: float,
    ) -> Tensor:
        own, *ancestors = parts
        output, log_sum = kernel.forward(own, scale, query, key, value)
        for part in ancestors:
            output, queries, keys = output.float(), part.queries, part.keys
            added, added_log_sum = kernel.forward(
                part, scale, queries.gather(query), keys.gather(key), keys.gather(value)
            )
            log_sum_so_far = queries.gather(log_sum)
            share = (added_log_sum - log_sum_so_far).sigmoid_()
            queries.update(output, methodcaller("lerp_", added.float(), share[..., None]))
            queries.put(log_sum, torch.logaddexp(log_sum_so_far, added_log_sum))
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sum)
        ctx.kernel, ctx.parts, ctx.scale = kernel, parts, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (own, *ancestors), rows = ctx.parts, (grad.contiguous(), *ctx.saved_tensors)
        totals = ctx.kernel.backward(own, ctx.scale, rows)
        if len(ancestors) > 1:  # one addition is rounded once, whatever the dtype
            totals = [total.float() for total in totals]
        for part in ancestors:
            queries, keys = part.queries, part.keys
            sides = (queries, queries, keys, keys, queries, queries)
            inputs = [side.gather(row) for side, row in zip(sides, rows, strict=True)]
            added = ctx.kernel.backward(part, ctx.scale, inputs)
            for total, side, gradient in zip(totals, (queries, keys, keys), added, strict=True):
                side.update(total, methodcaller("add_", gradient))
        return *(total.to(grad.dtype) for total in totals), None, None, None

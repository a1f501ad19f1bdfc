"""Computes packed attention with torch's own operator, on any device."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from galley.platform.kernels.segments import Block, Segments


def blocked_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    outputs = [
        scaled_dot_product_attention(
            block.own.gather(query).transpose(1, 2),
            _parent_and_own(block, key).transpose(1, 2),
            _parent_and_own(block, value).transpose(1, 2),
            attn_mask=block.visible,
            is_causal=block.parents is None,
            scale=scale,
            enable_gqa=True,
        ).transpose(1, 2)
        for block in segments.blocks
    ]
    return segments.join(outputs)


def _parent_and_own(block: Block, row: Tensor) -> Tensor:
    own = block.own.gather(row)
    return own if block.parents is None else torch.cat([block.parents.gather(row), own], 1)

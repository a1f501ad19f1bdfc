"""Implements Ulysses context parallelism: all-to-alls reshard between tokens and heads."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from galley.packing.collectives import exchange, gather_rows
from galley.packing.mixer import PackedMixer
from galley.packing.routing import RoutingMonitor
from galley.platform import Platform
from galley.platform.kernels.segments import Segments


class UlyssesMixer(PackedMixer):
    """Computes this rank's heads over all tokens. Heads are zero-padded to divide among ranks."""

    def __init__(
        self,
        platform: Platform,
        segments: Segments,
        routing: RoutingMonitor,
        group: dist.ProcessGroup,
    ) -> None:
        super().__init__(platform, segments, routing)
        self._group = group

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        heads, key_heads = query.shape[1], key.shape[1]
        if key_heads % self._group.size() == 0:
            key, value = self._shard_heads(key), self._shard_heads(value)
        else:
            # Ranks share key heads, so each gathers them all and keeps those that it needs.
            needed = self._own_heads(torch.arange(heads, device=key.device) // (heads // key_heads))
            key, value = (gather_rows(x, self._group).index_select(1, needed) for x in (key, value))
        return self._shard_tokens(
            super().attend(layer, self._shard_heads(query), key, value, scale), heads
        )

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        output = super().convolve(layer, self._shard_heads(inputs), self._own_heads(weight))
        return self._shard_tokens(output, len(weight))

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        columns = map(self._shard_heads, (query, key, value, log_decay, beta))
        return self._shard_tokens(super().delta_rule(layer, *columns), value.shape[1])

    def _padded(self, tensor: Tensor, axis: int) -> Tensor:
        missing = -tensor.shape[axis] % self._group.size()
        return pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, missing)) if missing else tensor

    def _own_heads(self, by_head: Tensor) -> Tensor:
        return self._padded(by_head, 0).chunk(self._group.size())[self._group.rank()]

    def _shard_heads(self, tensor: Tensor) -> Tensor:
        """Turns [own tokens, all heads, ...] into [all tokens, own heads, ...]."""
        parts = self._padded(tensor, 1).unflatten(1, (self._group.size(), -1)).transpose(0, 1)
        return exchange(parts, self._group).flatten(0, 1)

    def _shard_tokens(self, tensor: Tensor, heads: int) -> Tensor:
        parts = exchange(tensor.unflatten(0, (self._group.size(), -1)), self._group)
        return parts.transpose(0, 1).flatten(1, 2)[:, :heads]

"""Implements Ulysses context parallelism: all-to-alls reshard between tokens and heads."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from galley.packing.collectives import exchange
from galley.packing.mixer import PackedMixer, split_qkv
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
        heads, key_heads, ranks = query.shape[1], key.shape[1], self._group.size()
        # Ranks that share a key head each get a copy. If padding moves the query heads out of step
        # with their keys, each of those gets one.
        copies = heads // key_heads if heads % ranks else ranks // math.gcd(key_heads, ranks)
        if copies > 1:
            key, value = (x.repeat_interleave(copies, 1) for x in (key, value))
        joined = self._shard_heads(query, key, value)
        own = [-(-x.shape[1] // ranks) * x.shape[2] for x in (query, key, value)]
        query, key, value = (
            torch.unflatten(part, 1, (-1, x.shape[2]))
            for part, x in zip(joined.split_with_sizes(own, 1), (query, key, value), strict=True)
        )
        return self._shard_tokens(super().attend(layer, query, key, value, scale), heads)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        output = super().convolve(layer, self._shard_heads(inputs), self._own_heads(weight))
        return self._shard_tokens(output, len(weight))

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        # The columns may differ in dtype, so each travels alone.
        columns = (
            self._shard_heads(x).view(len(x) * self._group.size(), -1, *x.shape[2:])
            for x in (query, key, value, log_decay, beta)
        )
        return self._shard_tokens(super().delta_rule(layer, *columns), value.shape[1])

    def gated_delta_net(
        self,
        layer: int,
        qkv: Tensor,
        step: Tensor,
        beta: Tensor,
        *,
        conv_weight: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        key_dim: int,
        value_dim: int,
    ) -> Tensor:
        """Takes one all-to-all each way. A key head goes to one rank with all its value heads."""
        heads = len(a_log)
        weights = split_qkv(conv_weight, 0, heads, key_dim, value_dim)
        key_heads, taps = len(weights[0]), conv_weight.shape[1]
        *weights, a_log, dt_bias = (
            self._own_heads(x.reshape(key_heads, -1)).flatten() for x in (*weights, a_log, dt_bias)
        )
        conv_weight = torch.cat(weights).view(-1, taps)
        columns = (*split_qkv(qkv, 1, heads, key_dim, value_dim), step, beta)
        joined = self._shard_heads(*(x.reshape(len(x), key_heads, -1) for x in columns))
        output = super().gated_delta_net(
            layer,
            *joined.split_with_sizes([len(conv_weight), len(a_log), len(a_log)], 1),
            conv_weight=conv_weight,
            a_log=a_log,
            dt_bias=dt_bias,
            key_dim=key_dim,
            value_dim=value_dim,
        )
        return self._shard_tokens(output, heads)

    def _padded(self, tensor: Tensor, axis: int) -> Tensor:
        missing = -tensor.shape[axis] % self._group.size()
        return pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, missing)) if missing else tensor

    def _own_heads(self, by_head: Tensor) -> Tensor:
        return self._padded(by_head, 0).chunk(self._group.size())[self._group.rank()]

    def _shard_heads(self, *tensors: Tensor) -> Tensor:
        """Turns each [own tokens, all heads, ...] into [all tokens, own heads x ...].

        They travel in one all-to-all, and come back side by side.
        """
        ranks = self._group.size()
        parts = [self._padded(x, 1).reshape(len(x), ranks, -1).transpose(0, 1) for x in tensors]
        return exchange(torch.cat(parts, 2), self._group).flatten(0, 1)

    def _shard_tokens(self, tensor: Tensor, heads: int) -> Tensor:
        parts = exchange(tensor.unflatten(0, (self._group.size(), -1)), self._group)
        return parts.transpose(0, 1).flatten(1, 2)[:, :heads]

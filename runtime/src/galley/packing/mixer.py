"""Defines the operations across tokens: attention, convolution and the delta rule."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from galley.errors import InputError
from galley.packing.routing import RoutingMonitor
from galley.platform import Platform
from galley.platform.kernels.experts import Experts
from galley.platform.kernels.recurrent import DecayWeights
from galley.platform.kernels.segments import Segments

Columns = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
"""Holds the delta rule's query, key, value, decay and beta."""
CANNOT_REPLAY = "trainer.routing_replay needs a family whose layers call Mixer.route."


class Mixer(ABC):
    """Runs a layer's operations across tokens, so that one model can train, prefill and decode."""

    def __init__(self, platform: Platform, routing: RoutingMonitor | None = None) -> None:
        self._platform, self._routing = platform, routing
        self.routes: list[Tensor] = []
        """While sampling, it gets each layer's chosen experts as [tokens, top-k]."""

    @abstractmethod
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Computes causal attention. All tensors are [tokens, heads, dim]."""

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        """Computes a causal depthwise convolution of [tokens, channels] by [channels, taps]."""
        return self._convolve(layer, inputs, weight, silu=False)

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Runs the gated delta rule on [tokens, heads, dim]. The two gates are [tokens, heads]."""
        return self._delta_rule(layer, (query, key, value, log_decay, beta), None)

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
        """Computes Gated DeltaNet from its projections to [tokens, value heads, value_dim].

        `qkv` has all the queries, then the keys, then the values. They go through the convolution
        and a SiLU, and queries and keys through an L2 norm. Value heads may share a key head.
        `step` and `beta` are [tokens, value heads]. The delta rule's log decay is
        -exp(a_log) * softplus(step + dt_bias), and it takes the sigmoid of `beta`.
        """
        mixed = self._convolve(layer, qkv, conv_weight, silu=True)
        query, key, value = split_qkv(mixed, 1, len(a_log), key_dim, value_dim)
        columns = (query, key, value, step, beta)
        return self._delta_rule(layer, columns, DecayWeights(a_log, dt_bias))

    def gated_norm(self, hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Returns RMSNorm(hidden) * silu(gate). Both are [tokens, heads, dim]."""
        return self._platform.gated_norm(hidden, gate, weight, eps)

    def route(
        self,
        layer: int,
        logits: Tensor,
        top_k: int,
        *,
        normalize: bool,
        chosen: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's weights and experts, both [tokens, top_k], from a router's logits.

        The weights are its softmax, and with `normalize` sum to 1. Under routing replay the experts
        are the sampler's, and the weights still this router's, so that it learns. A layer that is
        recomputed may pass the experts that were `chosen` the first time.
        """
        if chosen is None:
            chosen = logits.topk(top_k).indices
            chosen = self._routing.choose(layer, chosen) if self._routing else chosen
        if self._routing:
            logits = self._routing.watch(layer, logits, chosen)
        else:
            self.routes.append(chosen)
        if normalize:
            return logits.gather(1, chosen).softmax(1), chosen
        return logits.softmax(1).gather(1, chosen), chosen

    def watch_router(self, layer: int, logits: Tensor, top_k: int) -> Tensor:
        """Records expert load for a layer that chooses by itself, and so cannot replay routes.

        It returns the logits to route by, which carry any router loss.
        """
        if self._routing is None:
            return logits
        if self._routing.replays:
            raise InputError(CANNOT_REPLAY)
        return self._routing.watch(layer, logits, logits.topk(top_k).indices)

    def experts(
        self, hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Experts, down: Experts
    ) -> Tensor:
        """Sums each token's `chosen` SwiGLU experts by `weights`. Both are [tokens, top_k]."""
        return self._platform.experts(hidden, chosen, weights, gate_up, down)

    # These two are not abstract, since a subclass may override `convolve` and `delta_rule` instead.
    def _convolve(self, layer: int, inputs: Tensor, weight: Tensor, silu: bool) -> Tensor:
        raise NotImplementedError

    def _delta_rule(
        self, layer: int, columns: Columns, decay_weights: DecayWeights | None
    ) -> Tensor:
        raise NotImplementedError


class PackedMixer(Mixer):
    def __init__(
        self, platform: Platform, segments: Segments, routing: RoutingMonitor | None = None
    ) -> None:
        super().__init__(platform, routing)
        self._segments = segments

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self._platform.attention(query, key, value, self._segments, scale)

    def _convolve(self, layer: int, inputs: Tensor, weight: Tensor, silu: bool) -> Tensor:
        return self._platform.convolution(inputs, weight, self._segments, silu)

    def _delta_rule(
        self, layer: int, columns: Columns, decay_weights: DecayWeights | None
    ) -> Tensor:
        return self._platform.delta_rule(*columns, self._segments, decay_weights)[0]


def split_qkv(qkv: Tensor, axis: int, heads: int, key_dim: int, value_dim: int) -> list[Tensor]:
    """Splits the channels on `axis` into the heads of the queries, the keys and the values."""
    keys = (qkv.shape[axis] - heads * value_dim) // 2
    parts = qkv.split_with_sizes([keys, keys, heads * value_dim], axis)
    dims = (key_dim, key_dim, value_dim)
    return [torch.unflatten(x, axis, (-1, dim)) for x, dim in zip(parts, dims, strict=True)]

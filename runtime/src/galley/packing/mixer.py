"""Defines the operations across tokens: attention, convolution and the delta rule."""

from abc import ABC, abstractmethod

from torch import Tensor

from galley.packing.routing import RoutingMonitor
from galley.platform import Platform
from galley.platform.kernels.segments import Segments


class Mixer(ABC):
    """Runs a layer's operations across tokens, so that one model can train, prefill and decode."""

    def __init__(self, platform: Platform, routing: RoutingMonitor | None = None) -> None:
        self._platform, self._routing = platform, routing

    @abstractmethod
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Computes causal attention. All tensors are [tokens, heads, dim]."""

    @abstractmethod
    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        """Computes a causal depthwise convolution of [tokens, channels] by [channels, taps]."""

    @abstractmethod
    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Runs the gated delta rule on [tokens, heads, dim]. The two gates are [tokens, heads]."""

    def watch_router(self, layer: int, logits: Tensor, top_k: int) -> Tensor:
        """Records expert load, and returns the logits to route by, which carry any router loss."""
        return self._routing.watch(layer, logits, top_k) if self._routing else logits

    def experts(
        self, hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        """Sums each token's `chosen` SwiGLU experts by `weights`. Both are [tokens, top_k]."""
        return self._platform.experts(hidden, chosen, weights, gate_up, down)


class PackedMixer(Mixer):
    def __init__(
        self, platform: Platform, segments: Segments, routing: RoutingMonitor | None = None
    ) -> None:
        super().__init__(platform, routing)
        self._segments = segments

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self._platform.attention(query, key, value, self._segments, scale)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        return self._platform.convolution(inputs, weight, self._segments)

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        return self._platform.delta_rule(query, key, value, log_decay, beta, self._segments)[0]

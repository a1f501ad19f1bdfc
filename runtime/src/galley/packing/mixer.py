"""Defines the operations across tokens: attention, convolution and the delta rule."""

from abc import ABC, abstractmethod

from torch import Tensor

from galley.errors import InputError
from galley.packing.routing import RoutingMonitor
from galley.platform import Platform
from galley.platform.kernels.experts import Experts
from galley.platform.kernels.segments import Segments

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

    @abstractmethod
    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        """Computes a causal depthwise convolution of [tokens, channels] by [channels, taps]."""

    @abstractmethod
    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Runs the gated delta rule on [tokens, heads, dim]. The two gates are [tokens, heads]."""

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

"""The only operations of a model in which tokens see each other."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from galley.platform import Platform
from galley.platform.segments import Segments


class Mixer(Protocol):
    """Layers hand these to a Mixer, so one model serves training, prefill and decoding."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Causal attention. All tensors are [tokens, heads, dim]."""
        ...


@dataclass
class PackedMixer:
    platform: Platform
    segments: Segments

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self.platform.attention(query, key, value, self.segments, scale)

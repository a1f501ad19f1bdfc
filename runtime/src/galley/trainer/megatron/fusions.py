"""The WeightMap's rules for Megatron: which tensors one parameter joins, and how it is divided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Fusion:
    """A rule is only an order of rows, so it runs in both directions."""

    sources: tuple[str, ...]
    """The model's tensors, which are joined along `axis`."""
    axis: int | None = None
    """What tensor parallelism cuts into equal parts. None gives every rank the whole."""
    groups: int | None = None
    """Each section is cut into this many groups, which then alternate; by default one a rank."""
    sections: Callable[[list[Tensor]], Sequence[Tensor]] = list
    """From each source's row numbers to those of the sections."""

    def shard(self, sources: Sequence[Tensor], rank: int, ranks: int) -> Tensor:
        if self.axis is None:
            return sources[0]
        order = self._order([source.shape[self.axis] for source in sources], ranks)
        return torch.cat(list(sources), self.axis).index_select(self.axis, order.chunk(ranks)[rank])

    def unshard(self, shards: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        if self.axis is None:
            return [shards[0]]
        sizes = [shape[self.axis] for shape in shapes]
        order = self._order(sizes, len(shards)).argsort().to(shards[0].device)
        joined = torch.cat(list(shards), self.axis).index_select(self.axis, order)
        return list(joined.split(sizes, self.axis))

    def _order(self, sizes: list[int], ranks: int) -> Tensor:
        sections = self.sections(list(torch.arange(sum(sizes)).split(sizes)))
        return torch.cat(
            [section.reshape(self.groups or ranks, -1) for section in sections], 1
        ).flatten()

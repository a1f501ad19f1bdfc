"""Maps Hugging Face tensors to Megatron's fused and sharded parameters, and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Fusion:
    """Says how tensors form one Megatron parameter. It only reorders rows, so it is reversible."""

    sources: tuple[str, ...]
    """Names the model's tensors that are concatenated along `axis`."""
    axis: int | None = None
    """Tensor parallelism splits this axis evenly. With None, every rank holds the whole tensor."""
    groups: int | None = None
    """Each section is cut into this many groups, which are interleaved. None means one per rank."""
    sections: Callable[[list[Tensor]], Sequence[Tensor]] = list
    """Maps the row numbers of each source to those of each section. By default they are equal."""

    def shard(self, sources: Sequence[Tensor], rank: int, ranks: int) -> Tensor:
        if self.axis is None:
            return sources[0]
        indices = self.indices([source.shape[self.axis] for source in sources], rank, ranks)
        return torch.cat(list(sources), self.axis).index_select(self.axis, indices)

    def indices(self, sizes: list[int], rank: int, ranks: int) -> Tensor:
        """Returns where a rank's shard lies along `axis` of the concatenated sources."""
        return self._order(sizes, ranks).chunk(ranks)[rank]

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

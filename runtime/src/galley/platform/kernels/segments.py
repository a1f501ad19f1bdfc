"""Describes the segments of a packed row, in the forms that kernels read."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby

import torch
from torch import Tensor

# Lengths within this factor share a rectangle: a little padding for far fewer kernel calls.
SIMILAR_LENGTH = 1.3
SHORT_LENGTH = 16


@dataclass(frozen=True)
class Rectangle:
    """Lays segments out as the right-padded rows of a matrix."""

    segments: Tensor
    tokens: Tensor
    """Holds indices into the packed row as [segments, longest]. Padding repeats the last one."""
    real: Tensor

    def gather(self, row: Tensor) -> Tensor:
        return row.index_select(0, self.tokens.flatten()).view(*self.tokens.shape, *row.shape[1:])


@dataclass(frozen=True)
class Block:
    """Holds segments of similar length, with their parents if they have any."""

    own: Rectangle
    parents: Rectangle | None

    @cached_property
    def visible(self) -> Tensor | None:
        """Returns a [segments, 1, own, parent + own] mask, or None for plain causal attention."""
        if self.parents is None:
            return None
        count, length = self.own.tokens.shape
        causal = self.own.real.new_ones(length, length).tril().expand(count, -1, -1)
        return torch.cat([self.parents.real[:, None].expand(-1, length, -1), causal], -1)[:, None]


@dataclass(frozen=True)
class Sequences:
    """Lists tokens of the packed row end to end, as variable-length kernels take them."""

    lengths: tuple[int, ...]
    bounds: Tensor
    """Holds `cu_seqlens` in int32: zero, and then each sequence's end."""
    tokens: Tensor
    is_whole_row: bool

    @cached_property
    def long_bounds(self) -> tuple[Tensor, Tensor]:
        """Returns the bounds as int64, on the device and on the host.

        flash-linear-attention caches its indices by these tensors' identity, so every layer must
        pass the same ones. It does not cache tensors that were made in inference mode.
        """
        with torch.inference_mode(False):
            return self.bounds.long(), torch.tensor([0, *accumulate(self.lengths)])

    def gather(self, row: Tensor) -> Tensor:
        return row if self.is_whole_row else row.index_select(0, self.tokens)


@dataclass(frozen=True)
class Segments:
    """Splits a packed row into runs of tokens. One may continue a parent that itself has none."""

    lengths: tuple[int, ...]
    parents: tuple[int | None, ...]
    device: torch.device = field(default=torch.device("cpu"))
    padding: tuple[int, ...] | None = None
    """Counts the padding at the end of each segment, in a padded batch of equal lengths."""

    @cached_property
    def own(self) -> Sequences:
        return self._sequences([(index,) for index in range(len(self.lengths))])

    @cached_property
    def with_parents(self) -> Sequences:
        """Returns each segment preceded by its parent, which is all that it attends to."""
        return self._sequences([(i,) if p is None else (p, i) for i, p in enumerate(self.parents)])

    @cached_property
    def roots(self) -> Sequences:
        return self._sequences([(i,) for i, parent in enumerate(self.parents) if parent is None])

    @cached_property
    def children(self) -> Sequences:
        return self._sequences([(i,) for i, p in enumerate(self.parents) if p is not None])

    @cached_property
    def parents_among_roots(self) -> Tensor:
        """Returns, for each child, the index of its parent in `roots`."""
        counts = list(accumulate(parent is None for parent in self.parents))
        places = [counts[parent] - 1 for parent in self.parents if parent is not None]
        return torch.tensor(places, device=self.device)

    @cached_property
    def starts(self) -> Tensor:
        return torch.tensor((0, *self.lengths[:-1]), device=self.device).cumsum(0)

    @cached_property
    def last_tokens(self) -> Tensor:
        return torch.tensor(self.lengths, device=self.device).cumsum(0) - 1

    @cached_property
    def predecessors(self) -> Tensor:
        """Returns the index of each token's predecessor. One past the row's end means none."""
        end = sum(self.lengths)
        before = torch.arange(-1, end, device=self.device)
        lasts = self.last_tokens.tolist()
        inherited = [end if parent is None else lasts[parent] for parent in self.parents]
        before[self.starts] = torch.tensor(inherited, device=self.device)
        before[end] = end
        return before

    @cached_property
    def of_token(self) -> Tensor:
        """Returns the index of each token's segment."""
        return torch.repeat_interleave(torch.tensor(self.lengths)).to(self.device)

    @cached_property
    def positions(self) -> Tensor:
        """Returns each token's position id, counted from the start of its parent."""
        inherited = [0 if parent is None else self.lengths[parent] for parent in self.parents]
        offsets = torch.tensor(inherited, device=self.device) - self.starts
        return torch.arange(sum(self.lengths), device=self.device) + offsets[self.of_token]

    @cached_property
    def blocks(self) -> list[Block]:
        """Groups the segments by similar length, with parents before their children."""
        members = defaultdict(list)
        for index, (length, parent) in enumerate(zip(self.lengths, self.parents, strict=True)):
            parent_class = 0 if parent is None else _length_class(self.lengths[parent])
            members[parent_class, _length_class(length)].append(index)
        blocks = []
        for _, own in sorted(members.items()):
            parents = [parent for index in own if (parent := self.parents[index]) is not None]
            blocks.append(
                Block(self._rectangle(own), self._rectangle(parents) if parents else None)
            )
        return blocks

    @cached_property
    def parent_child_spans(self) -> list[tuple[slice, slice]]:
        """Returns the token spans of a parent and its children, for each run of siblings."""
        starts, spans = list(accumulate(self.lengths, initial=0)), []
        for parent, run in groupby(range(len(self.lengths)), key=self.parents.__getitem__):
            if parent is not None:
                children = list(run)
                own = slice(starts[parent], starts[parent + 1])
                spans.append((own, slice(starts[children[0]], starts[children[-1] + 1])))
        return spans

    def join(self, rectangles: list[Tensor]) -> Tensor:
        """Rebuilds the packed row from one [segments, longest, ...] result for each block."""
        padded = torch.cat([rectangle.flatten(0, 1) for rectangle in rectangles])
        return padded.index_select(0, self._places_in_blocks)

    @cached_property
    def _places_in_blocks(self) -> Tensor:
        tokens = torch.cat([block.own.tokens.flatten() for block in self.blocks])
        places = torch.cat([block.own.real.flatten() for block in self.blocks]).nonzero()[:, 0]
        return torch.empty_like(places).index_copy_(0, tokens[places], places)

    def _sequences(self, chains: list[tuple[int, ...]]) -> Sequences:
        starts = list(accumulate(self.lengths, initial=0))
        members = [index for chain in chains for index in chain]
        lengths = tuple(sum(self.lengths[index] for index in chain) for chain in chains)
        tokens = [torch.arange(starts[index], starts[index + 1]) for index in members]
        return Sequences(
            lengths,
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device),
            torch.cat([torch.arange(0), *tokens]).to(self.device),
            members == list(range(len(self.lengths))),
        )

    def _rectangle(self, members: list[int]) -> Rectangle:
        sizes = [self.lengths[index] for index in members]
        segments = torch.tensor(members, device=self.device)
        lengths = torch.tensor(sizes, device=self.device)[:, None]
        columns = torch.arange(max(sizes), device=self.device)
        tokens = self.starts[segments, None] + torch.minimum(columns, lengths - 1)
        return Rectangle(segments, tokens, columns < lengths)


def _length_class(length: int) -> int:
    return math.ceil(math.log(max(length, SHORT_LENGTH), SIMILAR_LENGTH))

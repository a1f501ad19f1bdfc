"""Describes the segments of a packed row, in the forms that kernels read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from galley.platform.kernels.blocks import Blocks, similar_lengths
from galley.platform.transfers import upload


@dataclass(frozen=True)
class Sequences:
    """Lists runs of the packed row's tokens end to end, as variable-length kernels take them."""

    starts: tuple[int, ...]
    lengths: tuple[int, ...]
    device: torch.device

    @cached_property
    def bounds(self) -> Tensor:
        """Returns `cu_seqlens` in int32: zero, and then each sequence's end."""
        return upload(torch.tensor([0, *accumulate(self.lengths)]), self.device, torch.int32)

    @cached_property
    def long_bounds(self) -> Tensor:
        """Returns the bounds as int64.

        flash-linear-attention caches its indices by this tensor's identity, so every layer must
        pass the same one. It does not cache tensors that were made in inference mode.
        """
        with torch.inference_mode(False):
            return self.bounds.long()

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.lengths, similar_lengths(self.lengths), self.device)

    def gather(self, row: Tensor) -> Tensor:
        places = self._places
        return row[places] if isinstance(places, slice) else row.index_select(0, places)

    def put(self, row: Tensor, values: Tensor) -> None:
        """Writes `values` to the places that `gather` reads."""
        if isinstance(self._places, slice):
            row[self._places] = values
        else:
            row.index_copy_(0, self._places, values)

    def update(self, row: Tensor, change: Callable[[Tensor], Tensor]) -> None:
        """Applies `change`, which works in place, to the places that `gather` reads."""
        changed = change(self.gather(row))
        if not isinstance(self._places, slice):
            self.put(row, changed)

    @cached_property
    def _places(self) -> slice | Tensor:
        first, last = self.starts[0], self.starts[-1] + self.lengths[-1]
        if last - first == sum(self.lengths):
            return slice(first, last)
        runs = zip(self.starts, self.lengths, strict=True)
        return upload(torch.cat([torch.arange(start, start + n) for start, n in runs]), self.device)


@dataclass(frozen=True)
class AttentionPart:
    """Pairs sequences of queries with some of the keys that they attend to."""

    queries: Sequences
    keys: Sequences
    is_causal: bool

    @cached_property
    def blocks(self) -> tuple[Blocks, Blocks]:
        """Returns the blocks of the queries and those of their keys."""
        queries, keys, device = self.queries.lengths, self.keys.lengths, self.keys.device
        members = similar_lengths(queries, keys)
        return Blocks(queries, members, device), Blocks(keys, members, device)


@dataclass(frozen=True)
class Level:
    """Holds the segments that have the same number of ancestors."""

    sequences: Sequences
    parents: Tensor | None
    """Holds the place of each segment's parent in the level before. The first level has none."""


@dataclass(frozen=True)
class Segments:
    """Splits a packed row into runs of tokens, each of which may continue a parent.

    They are in depth-first order, so all the descendants of a segment follow it without a gap.
    """

    lengths: tuple[int, ...]
    parents: tuple[int | None, ...]
    device: torch.device = field(default=torch.device("cpu"))
    padding: tuple[int, ...] | None = None
    """Counts the padding at the end of each segment, in a padded batch of equal lengths."""

    @cached_property
    def levels(self) -> list[Level]:
        levels = []
        places: dict[int, int] = {}
        for members in self._by_depth:
            parents = [places[parent] for i in members if (parent := self.parents[i]) is not None]
            in_level_before = upload(torch.tensor(parents), self.device) if parents else None
            levels.append(Level(self._sequences(members), in_level_before))
            places = {index: place for place, index in enumerate(members)}
        return levels

    @cached_property
    def sequences(self) -> Sequences:
        """Returns every segment as a sequence of its own."""
        return self._sequences(range(len(self.lengths)))

    @cached_property
    def attention_parts(self) -> list[AttentionPart]:
        """Divides attention into parts that hold no key twice, one for each level.

        In the first, every segment attends to itself. In each of the others, the parents of one
        level are attended to by all their descendants.
        """
        descendants = [0] * len(self.lengths)
        for index in reversed(range(len(self.lengths))):
            if (parent := self.parents[index]) is not None:
                descendants[parent] += self.lengths[index] + descendants[index]
        parts = [AttentionPart(self.sequences, self.sequences, is_causal=True)]
        for members in self._by_depth[:-1]:
            parents = [index for index in members if descendants[index]]
            starts = tuple(self._bounds[index + 1] for index in parents)
            queries = Sequences(starts, tuple(descendants[i] for i in parents), self.device)
            parts.append(AttentionPart(queries, self._sequences(parents), is_causal=False))
        return parts

    @cached_property
    def leaf_paths(self) -> list[list[int]]:
        """Returns, for each segment without children, the segments from its root down to it."""
        paths: list[list[int]] = []
        for index, parent in enumerate(self.parents):
            paths.append([index] if parent is None else [*paths[parent], index])
        parents = set(self.parents)
        return [path for path in paths if path[-1] not in parents]

    @cached_property
    def unshared(self) -> tuple["Segments", Tensor, Tensor]:
        """Returns a row with each of `leaf_paths` as a segment, and the indices to it and back."""
        runs = (self._bounds[i : i + 2] for path in self.leaf_paths for i in path)
        copied = torch.cat([torch.arange(*run) for run in runs])
        places = torch.zeros(self._bounds[-1], dtype=torch.int64)
        places.scatter_reduce_(0, copied, torch.arange(len(copied)), "amax")
        lengths = tuple(sum(self.lengths[index] for index in path) for path in self.leaf_paths)
        row = Segments(lengths, (None,) * len(lengths), self.device)
        return row, upload(copied, self.device), upload(places, self.device)

    @cached_property
    def last_tokens(self) -> Tensor:
        return upload(torch.tensor(self._bounds[1:]) - 1, self.device)

    @cached_property
    def predecessors(self) -> Tensor:
        """Returns the index of each token's predecessor. One past the row's end means none."""
        end = self._bounds[-1]
        inherited = [end if p is None else self._bounds[p + 1] - 1 for p in self.parents]
        before = torch.arange(-1, end)
        before[self._bounds] = torch.tensor([*inherited, end])
        return upload(before, self.device)

    @cached_property
    def of_token(self) -> Tensor:
        """Returns the index of each token's segment."""
        return upload(torch.repeat_interleave(torch.tensor(self.lengths)), self.device)

    @cached_property
    def positions(self) -> Tensor:
        """Returns each token's position id, which counts the tokens of its ancestors too."""
        firsts: list[int] = []
        for parent in self.parents:
            firsts.append(0 if parent is None else firsts[parent] + self.lengths[parent])
        offsets = torch.tensor(firsts) - torch.tensor(self._bounds[:-1])
        by_token = offsets.repeat_interleave(torch.tensor(self.lengths))
        return upload(torch.arange(len(by_token)) + by_token, self.device)

    @cached_property
    def _bounds(self) -> list[int]:
        return list(accumulate(self.lengths, initial=0))

    @cached_property
    def _by_depth(self) -> list[list[int]]:
        levels: list[list[int]] = []
        depths: list[int] = []
        for index, parent in enumerate(self.parents):
            depths.append(0 if parent is None else depths[parent] + 1)
            if depths[-1] == len(levels):
                levels.append([])
            levels[depths[-1]].append(index)
        return levels

    def _sequences(self, members: Iterable[int]) -> Sequences:
        starts, lengths = zip(*((self._bounds[i], self.lengths[i]) for i in members), strict=True)
        return Sequences(starts, lengths, self.device)

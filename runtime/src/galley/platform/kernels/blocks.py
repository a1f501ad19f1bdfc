"""Lays sequences out as padded matrices, for kernels that take no sequences of varying length."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from galley.platform.transfers import upload

# Lengths within this factor share a block: a little padding for far fewer kernel calls.
SIMILAR_LENGTH = 1.3
SHORT_LENGTH = 16


def similar_lengths(*lengths: Sequence[int]) -> list[list[int]]:
    """Groups the indices of the sequences that are about equally long by each of `lengths`."""
    members = defaultdict(list)
    for index, sizes in enumerate(zip(*lengths, strict=True)):
        classes = (math.ceil(math.log(max(size, SHORT_LENGTH), SIMILAR_LENGTH)) for size in sizes)
        members[tuple(classes)].append(index)
    return list(members.values())


class Blocks:
    """Makes each group of a row's sequences the right-padded rows of one matrix."""

    def __init__(self, lengths: Sequence[int], groups: list[list[int]], device: torch.device):
        starts, sizes = torch.tensor([0, *accumulate(lengths)]), torch.tensor(lengths)
        self.members = [upload(torch.tensor(group), device) for group in groups]
        self.order = upload(torch.tensor([i for group in groups for i in group]).argsort(), device)
        """Holds each sequence's place among the members of all the blocks."""
        self.real: list[Tensor | None] = []
        """For each block that has padding, a [sequences, longest] mask of what is not padding."""
        self._tokens: list[slice | Tensor] = []
        self._places, filled = torch.empty(sum(lengths), dtype=torch.int64), 0
        for group in groups:
            columns, own = torch.arange(max(lengths[i] for i in group)), sizes[group, None]
            tokens = starts[group, None] + torch.minimum(columns, own - 1)  # repeats the last token
            real = columns < own
            self._places[tokens[real]] = filled + real.flatten().nonzero()[:, 0]
            filled += real.numel()
            self.real.append(None if real.all() else upload(real, device))
            is_view = real.all() and group[-1] - group[0] + 1 == len(group)
            span = slice(int(starts[group[0]]), int(starts[group[-1] + 1]))
            self._tokens.append(span if is_view else upload(tokens.flatten(), device))
        self._places = upload(self._places, device)

    def split(self, row: Tensor) -> list[Tensor]:
        """Returns each block as [sequences, longest, ...]."""
        flat = (row[t] if isinstance(t, slice) else row.index_select(0, t) for t in self._tokens)
        return [x.unflatten(0, (len(m), -1)) for x, m in zip(flat, self.members, strict=True)]

    def zero_padding(self, blocks: list[Tensor]) -> list[Tensor]:
        return [
            block if real is None else block * real.view(*real.shape, *[1] * (block.ndim - 2))
            for block, real in zip(blocks, self.real, strict=True)
        ]

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        """Undoes `split`."""
        if len(blocks) == 1 and self.real[0] is None:
            return blocks[0].flatten(0, 1)
        return torch.cat([block.flatten(0, 1) for block in blocks]).index_select(0, self._places)

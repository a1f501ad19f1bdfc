"""Computes the attention of each sample's newest token over the cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from galley.sampler.builtin.cache import Cache


class DecodeShape(NamedTuple):
    samples: int
    prompts: int
    group_size: int
    """Each prompt has places for so many samples."""
    prompt_tokens: int
    own_tokens: int
    first_slot: int = 0
    """The prompts are in this slot and those after it."""
    common_tokens: int = 0
    """All the prompts begin with so many equal tokens, which are read from `first_slot` alone."""


class _RowIndices(NamedTuple):
    """Holds the indices that all layers share. A row is one key head of one sample."""

    to_grouped: Tensor
    """It gives each row's place in a grid of [prompts, heads, group_size]."""
    from_grouped: Tensor
    """It gives the row at each place of that grid, and any row for an empty place."""
    newest: Tensor
    """It gives the place of each row's new token among all those of the samples' cache."""
    mask: Tensor

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies each row's [queries, n] by its prompt's [n, m], which is not copied."""
        grouped = rows.index_select(0, self.from_grouped).view(len(matrices), -1, rows.shape[2])
        product = torch.bmm(grouped, matrices).view(-1, rows.shape[1], matrices.shape[2])
        return product.index_select(0, self.to_grouped)


class DecodeAttention:
    """Attends for one decode step. A group's queries meet their prompt in one product."""

    def __init__(self, cache: Cache, shape: DecodeShape, rows: Tensor) -> None:
        """A sample's row has its prompt's slot, its place in the group, and both their lengths."""
        self._cache, self._shape = cache, shape
        common = shape.common_tokens
        self._widths = [shape.prompt_tokens - common, shape.own_tokens, common]
        slots, self._in_group, lengths, self.places = rows.unbind(1)
        self._slots = slots - shape.first_slot
        self.positions = lengths + self.places
        in_prompt, in_sample, _ = (torch.arange(n, device=rows.device) for n in self._widths)
        beyond = [common + in_prompt >= lengths[:, None], in_sample > self.places[:, None]]
        unseen = torch.cat([*beyond, rows.new_zeros(len(rows), common, dtype=torch.bool)], 1)
        self._mask = torch.where(unseen, -torch.inf, 0.0)[:, None]
        self._indices: dict[int, _RowIndices] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        samples, heads, dim = key.shape
        indices = self._indices.get(heads) or self._index_rows(heads)
        prompt_keys, own_keys = self._extend(("keys", layer), key, indices)
        prompt_values, own_values = self._extend(("values", layer), value, indices)
        grouped = (query * scale).reshape(samples * heads, -1, dim)
        scores = [indices.times(grouped, prompt_keys.mT), torch.bmm(grouped, own_keys.mT)]
        if self._shape.common_tokens:
            scores.append(_times_common(grouped, self._common(("keys", layer)).mT))
        weights = (torch.cat(scores, -1) + indices.mask).softmax(-1).to(query.dtype)
        on_prompt, on_own, on_common = weights.split_with_sizes(self._widths, -1)
        output = indices.times(on_prompt, prompt_values).add_(torch.bmm(on_own, own_values))
        if self._shape.common_tokens:
            output += _times_common(on_common, self._common(("values", layer)))
        return output.view(samples, query.shape[1], -1)

    def _index_rows(self, heads: int) -> _RowIndices:
        shape, each_head = self._shape, torch.arange(heads, device=self._slots.device)
        rows = torch.arange(shape.samples * heads, device=each_head.device)
        grid = (self._slots[:, None] * heads + each_head) * shape.group_size + self._in_group[
            :, None
        ]
        empty_grid = rows.new_zeros(shape.prompts * heads * shape.group_size)
        self._indices[heads] = _RowIndices(
            grid.flatten(),
            empty_grid.scatter_(0, grid.flatten(), rows),
            rows * self._cache.shape.sample_tokens + self.places.repeat_interleave(heads),
            self._mask.repeat_interleave(heads, 0),
        )
        return self._indices[heads]

    def _common(self, name: tuple[str, int]) -> Tensor:
        shape = self._shape
        return self._cache.prompt_heads[name][shape.first_slot, :, : shape.common_tokens]

    def _extend(
        self, name: tuple[str, int], new: Tensor, indices: _RowIndices
    ) -> tuple[Tensor, Tensor]:
        """Caches `new`. Returns the prompts' and the samples' [slots x heads, tokens, dim]."""
        shape, (_, heads, dim) = self._shape, new.shape
        own = self._cache.sample_heads[name]
        prompt = self._cache.prompt_heads[name][shape.first_slot : shape.first_slot + shape.prompts]
        own.view(-1, dim).index_copy_(0, indices.newest, new.reshape(-1, dim))
        return (
            prompt.flatten(0, 1)[:, shape.common_tokens : shape.prompt_tokens],
            own.flatten(0, 1)[: shape.samples * heads, : shape.own_tokens],
        )


def _times_common(rows: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each row's [queries, n] by its head's [n, m], which all the samples share."""
    by_sample = rows.view(-1, len(matrices), *rows.shape[1:])
    return torch.einsum("shqn,hnm->shqm", by_sample, matrices).flatten(0, 1)

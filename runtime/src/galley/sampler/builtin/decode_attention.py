"""Computes the attention of each sample's newest token over the cache.

Calling an operator takes longer here than most of them take to run. So whatever the layers or the
steps have in common is prepared once. A row is one key head of one sample, with all its queries.
"""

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


class _Heads(NamedTuple):
    """Holds one layer's keys as [heads, dim, tokens], or its values as [heads, tokens, dim]."""

    common: Tensor
    prompts: Tensor
    own: Tensor
    by_place: Tensor
    """It is all of the samples' cache as [places, dim], for writing."""


class CacheWindow:
    """Holds the views of a cache that all decode steps of one shape read."""

    def __init__(self, cache: Cache, shape: DecodeShape) -> None:
        self.cache, self.shape = cache, shape
        self._layers: dict[int, tuple[_Heads, _Heads]] = {}

    def keys_and_values(self, layer: int) -> tuple[_Heads, _Heads]:
        if layer not in self._layers:
            *keys, by_place = self._heads(("keys", layer))
            transposed = _Heads._make([*(part.mT for part in keys), by_place])
            self._layers[layer] = transposed, self._heads(("values", layer))
        return self._layers[layer]

    def _heads(self, name: tuple[str, int]) -> _Heads:
        shape, own = self.shape, self.cache.sample_heads[name]
        prompts = self.cache.prompt_heads[name][shape.first_slot :][: shape.prompts]
        return _Heads(
            prompts[0, :, : shape.common_tokens],
            prompts[:, :, shape.common_tokens : shape.prompt_tokens].flatten(0, 1),
            own[: shape.samples, :, : shape.own_tokens].flatten(0, 1),
            own.flatten(0, 2),
        )


class _Rows(NamedTuple):
    """Holds the indices and masks that all layers share in one step."""

    to_grid: Tensor
    """It gives each row's place in a grid of [prompts, heads, group_size]."""
    from_grid: Tensor
    """It gives the row at each place of that grid, and any row for an empty place."""
    newest: Tensor
    """It gives the place of each row's new token among all those of the samples' cache."""
    prompt_mask: Tensor
    own_mask: Tensor


class DecodeAttention:
    """Attends for one decode step. A group's queries meet their prompt in one product."""

    def __init__(self, window: CacheWindow, samples: Tensor) -> None:
        """Each of `samples` is its prompt's slot, its place in the group, and both lengths."""
        self._window, shape = window, window.shape
        slots, self._in_group, self._prompt_lengths, self.places = samples.unbind(1)
        self._slots = slots - shape.first_slot
        self.positions = self._prompt_lengths + self.places
        common = shape.common_tokens
        self._widths = [shape.prompt_tokens - common, shape.own_tokens, common]
        self._rows: dict[int, _Rows] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        samples, heads, dim = key.shape
        rows = self._rows.get(heads) or self._index_rows(heads, query.dtype)
        keys, values = self._window.keys_and_values(layer)
        keys.by_place.index_copy_(0, rows.newest, key.reshape(-1, dim))
        values.by_place.index_copy_(0, rows.newest, value.reshape(samples * heads, -1))

        queries = query.reshape(samples * heads, -1, dim)
        in_grid = _to_grid(queries, rows, keys.prompts)
        on_prompts = torch.baddbmm(rows.prompt_mask, in_grid, keys.prompts, alpha=scale)
        scores = [
            _from_grid(on_prompts, rows, queries),
            torch.baddbmm(rows.own_mask, queries, keys.own, alpha=scale),
        ]
        if has_common := self._widths[2]:
            scores.append(_times_common(queries * scale, keys.common))
        weights = torch.cat(scores, -1).softmax(-1)

        of_prompts, of_own, of_common = weights.split_with_sizes(self._widths, -1)
        from_prompts = torch.bmm(_to_grid(of_prompts, rows, values.prompts), values.prompts)
        output = _from_grid(from_prompts, rows, queries).baddbmm_(of_own, values.own)
        if has_common:
            output += _times_common(of_common, values.common)
        return output.view(samples, query.shape[1], -1)

    def _index_rows(self, heads: int, dtype: torch.dtype) -> _Rows:
        shape, device = self._window.shape, self._slots.device
        rows = torch.arange(shape.samples * heads, device=device)
        prompt_heads = self._slots[:, None] * heads + torch.arange(heads, device=device)
        to_grid = (prompt_heads * shape.group_size + self._in_group[:, None]).flatten()
        from_grid = rows.new_zeros(shape.prompts * heads * shape.group_size)
        from_grid.scatter_(0, to_grid, rows)
        # A group's first place is filled whenever any is.
        prompt_lengths = self._prompt_lengths[from_grid[:: shape.group_size] // heads]
        places = self.places.repeat_interleave(heads)
        self._rows[heads] = _Rows(
            to_grid,
            from_grid,
            rows * self._window.cache.shape.sample_tokens + places,
            _mask(prompt_lengths - shape.common_tokens, self._widths[0], dtype),
            _mask(places + 1, self._widths[1], dtype),
        )
        return self._rows[heads]


def _mask(lengths: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Returns what to add to [rows, queries, width] scores, to hide those from `lengths` on."""
    is_beyond = torch.arange(width, device=lengths.device) >= lengths[:, None, None]
    return torch.where(is_beyond, -torch.inf, 0.0).to(dtype)


def _to_grid(by_row: Tensor, rows: _Rows, prompts: Tensor) -> Tensor:
    """Turns [rows, queries, n] into one matrix for each head of the `prompts`."""
    queries, width = by_row.shape[1:]
    count = prompts.shape[0]
    places = rows.from_grid.shape[0] // count
    return by_row.index_select(0, rows.from_grid).view(count, places * queries, width)


def _from_grid(in_grid: Tensor, rows: _Rows, queries: Tensor) -> Tensor:
    """Undoes `_to_grid`."""
    by_place = in_grid.view(rows.from_grid.shape[0], queries.shape[1], in_grid.shape[2])
    return by_place.index_select(0, rows.to_grid)


def _times_common(by_row: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each row's [queries, n] by its head's [n, m], which all the samples share."""
    by_sample = by_row.unflatten(0, (-1, matrices.shape[0]))
    return torch.einsum("shqn,hnm->shqm", by_sample, matrices).flatten(0, 1)

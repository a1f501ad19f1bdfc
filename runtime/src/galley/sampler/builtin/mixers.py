"""Attention and recurrence over the cache, for prefill and for decoding."""

from typing import NamedTuple

import torch
from torch import Tensor

from galley.packing.mixer import Mixer, PackedMixer
from galley.platform import Platform
from galley.platform.kernels.recurrent import convolution_state, delta_rule_step
from galley.platform.kernels.segments import Segments
from galley.sampler.builtin.cache import Cache


class PrefillMixer(PackedMixer):
    """Computes a packed row of prompts, and leaves what their samples need in the cache."""

    def __init__(self, platform: Platform, segments: Segments, cache: Cache, slots: Tensor) -> None:
        super().__init__(platform, segments)
        self._cache, self._slots, self._token_slots = cache, slots, slots[segments.of_token]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        for kind, new in (("keys", key), ("values", value)):
            self._cache.write_prompts(
                (kind, layer), self._token_slots, self._segments.positions, new
            )
        return super().attend(layer, query, key, value, scale)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        state = convolution_state(inputs, weight.shape[1], self._segments)
        self._cache.write_states(("convolution", layer), self._slots, state)
        return super().convolve(layer, inputs, weight)

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        output, states = self._platform.delta_rule(
            query, key, value, log_decay, beta, self._segments
        )
        self._cache.write_states(("recurrence", layer), self._slots, states)
        return output


class DecodeShape(NamedTuple):
    samples: int
    prompts: int
    group_size: int
    """Each prompt has places for so many samples."""
    prompt_tokens: int
    own_tokens: int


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


class DecodeMixer(Mixer):
    """Computes a new token for each sample. A group's queries meet their prompt in one product."""

    def __init__(self, platform: Platform, cache: Cache, shape: DecodeShape, rows: Tensor) -> None:
        """A sample's row has its prompt's slot, its place in the group, and both their lengths."""
        super().__init__(platform)
        self._cache, self._shape = cache, shape
        self._widths = [shape.prompt_tokens, shape.own_tokens]
        self._slots, self._in_group, lengths, self._places = rows.unbind(1)
        self.positions = lengths + self._places
        in_prompt, in_sample = (torch.arange(width, device=rows.device) for width in self._widths)
        unseen = torch.cat([in_prompt >= lengths[:, None], in_sample > self._places[:, None]], 1)
        self._mask = torch.where(unseen, -torch.inf, 0.0)[:, None]
        self._indices: dict[int, _RowIndices] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        samples, heads, dim = key.shape
        indices = self._indices.get(heads) or self._index_rows(heads)
        prompt_keys, own_keys = self._extend(("keys", layer), key, indices)
        prompt_values, own_values = self._extend(("values", layer), value, indices)
        grouped = (query * scale).reshape(samples * heads, -1, dim)
        on_both = [indices.times(grouped, prompt_keys.mT), torch.bmm(grouped, own_keys.mT)]
        weights = (torch.cat(on_both, -1) + indices.mask).softmax(-1).to(query.dtype)
        on_prompt, on_own = weights.split_with_sizes(self._widths, -1)
        output = indices.times(on_prompt, prompt_values).add_(torch.bmm(on_own, own_values))
        return output.view(samples, query.shape[1], -1)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        state = self._cache.sample_states["convolution", layer][: len(inputs)]
        window = torch.cat([state, inputs[..., None]], -1)
        state.copy_(window[..., 1:])
        return (window * weight).sum(-1)

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        state = self._cache.sample_states["recurrence", layer][: len(query)]
        return delta_rule_step(query, key, value, log_decay, beta, state)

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
            rows * self._cache.shape.sample_tokens + self._places.repeat_interleave(heads),
            self._mask.repeat_interleave(heads, 0),
        )
        return self._indices[heads]

    def _extend(
        self, name: tuple[str, int], new: Tensor, indices: _RowIndices
    ) -> tuple[Tensor, Tensor]:
        """Caches `new`. Returns the prompts' and the samples' [slots x heads, tokens, dim]."""
        shape, (_, heads, dim) = self._shape, new.shape
        own, prompt = self._cache.sample_heads[name], self._cache.prompt_heads[name]
        own.view(-1, dim).index_copy_(0, indices.newest, new.reshape(-1, dim))
        return (
            prompt.flatten(0, 1)[: shape.prompts * heads, : shape.prompt_tokens],
            own.flatten(0, 1)[: shape.samples * heads, : shape.own_tokens],
        )

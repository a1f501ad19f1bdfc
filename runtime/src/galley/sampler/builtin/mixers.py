"""Attention and recurrence over the cache, for prefill and for decoding."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from galley.errors import InputError
from galley.packing.mixer import CANNOT_REPLAY, Mixer, PackedMixer
from galley.platform import Platform
from galley.platform.kernels.recurrent import blocked_delta_rule, convolution_state, delta_rule_step
from galley.platform.kernels.segments import Segments
from galley.sampler.builtin.cache import ROUTES, Cache

# It bounds the mask, and the scores where torch has no fused kernel for masked attention.
QUERIES_AT_ONCE = 256


class PrefillMixer(PackedMixer):
    """Computes a packed row of prompts, and leaves what their samples need in the cache."""

    def __init__(
        self,
        platform: Platform,
        segments: Segments,
        cache: Cache,
        slots: list[int],
        starts: list[int],
    ) -> None:
        """Each segment goes into one of the prompts' `slots`, from its position in `starts` on."""
        super().__init__(platform, segments)
        self._cache, self._places = cache, list(zip(slots, starts, strict=True))
        self._slots, offsets = torch.tensor([slots, starts], device=segments.device)
        self._token_slots = self._slots[segments.of_token]
        self.positions = segments.positions + offsets[segments.of_token]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self._write_heads(layer, key, value)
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

    def keep_routes(self) -> None:
        routes = _stacked(self.routes)
        self._cache.write_prompts(ROUTES, self._token_slots, self.positions, routes)

    def _write_heads(self, layer: int, key: Tensor, value: Tensor) -> None:
        for kind, new in (("keys", key), ("values", value)):
            self._cache.write_prompts((kind, layer), self._token_slots, self.positions, new)


class ContinuingMixer(PrefillMixer):
    """Computes a packed row whose segments each go on from the keys and states in their slot."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self._write_heads(layer, key, value)
        keys, values = (self._cache.prompt_heads[kind, layer] for kind in ("keys", "values"))
        outputs, by_segment = [], query.split_with_sizes(list(self._segments.lengths))
        for (slot, end), own in zip(self._places, by_segment, strict=True):
            for queries in own.split(QUERIES_AT_ONCE):
                start, end = end, end + len(queries)
                output = scaled_dot_product_attention(
                    queries.transpose(0, 1)[None],
                    keys[None, slot, :, :end],
                    values[None, slot, :, :end],
                    attn_mask=query.new_ones(len(queries), end, dtype=torch.bool).tril_(start),
                    scale=scale,
                    enable_gqa=True,
                )
                outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        states, taps = self._cache.prompt_states["convolution", layer], weight.shape[1]
        lengths, places = (
            self._segments.lengths,
            (self._segments.of_token, self._segments.positions),
        )
        padded = inputs.new_zeros(len(lengths), max(lengths), inputs.shape[1])
        padded[places] = inputs
        windows = torch.cat([states[self._slots].mT, padded], 1).unfold(1, taps, 1)[places]
        states[self._slots] = windows[self._segments.last_tokens, :, 1:]
        return (windows * weight).sum(-1)

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        states = self._cache.prompt_states["recurrence", layer]
        (level,), columns = self._segments.levels, (query, key, value, log_decay, beta)
        output, final = blocked_delta_rule(columns, level.sequences, states[self._slots], True)
        assert final is not None
        states[self._slots] = final
        return output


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


class DecodeMixer(Mixer):
    """Computes a new token for each sample. A group's queries meet their prompt in one product."""

    def __init__(self, platform: Platform, cache: Cache, shape: DecodeShape, rows: Tensor) -> None:
        """A sample's row has its prompt's slot, its place in the group, and both their lengths."""
        super().__init__(platform)
        self._cache, self._shape = cache, shape
        common = shape.common_tokens
        self._widths = [shape.prompt_tokens - common, shape.own_tokens, common]
        slots, self._in_group, lengths, self._places = rows.unbind(1)
        self._slots = slots - shape.first_slot
        self.positions = lengths + self._places
        in_prompt, in_sample, _ = (torch.arange(n, device=rows.device) for n in self._widths)
        beyond = [common + in_prompt >= lengths[:, None], in_sample > self._places[:, None]]
        unseen = torch.cat([*beyond, rows.new_zeros(len(rows), common, dtype=torch.bool)], 1)
        self._mask = torch.where(unseen, -torch.inf, 0.0)[:, None]
        self._indices: dict[int, _RowIndices] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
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

    def keep_routes(self) -> None:
        samples = torch.arange(len(self._places), device=self._places.device)
        self._cache.sample_heads[ROUTES][samples, :, self._places] = _stacked(self.routes)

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


def _stacked(routes: list[Tensor]) -> Tensor:
    if not routes:
        raise InputError(CANNOT_REPLAY)
    return torch.stack(routes, 1).int()

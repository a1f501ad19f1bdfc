"""How tokens see each other while prompts are prefilled and while samples grow."""

from typing import NamedTuple

import torch
from torch import Tensor

from galley.packing.mixer import Mixer, PackedMixer
from galley.platform import Platform
from galley.platform.kernels.recurrent import convolution_state, delta_rule_step
from galley.platform.kernels.segments import Segments
from galley.sampler.builtin.cache import Cache


class PrefillMixer(PackedMixer):
    """A packed row of prompts, which leaves what their samples need in the cache."""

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
    seats: int
    """For the samples of one prompt."""
    prompt_tokens: int
    own_tokens: int


class _Seating(NamedTuple):
    """Indices that all layers share. A row is one key head of one sample."""

    seats: Tensor
    """Of each row, in [prompts, heads, seats]."""
    sitters: Tensor
    """The row in each seat; any row in an empty one."""
    newest: Tensor
    """Each row's new token, among all those of the samples' cache."""
    mask: Tensor

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row's [group, n] times its prompt's [n, m], which is not copied."""
        seated = rows.index_select(0, self.sitters).view(len(matrices), -1, rows.shape[2])
        product = torch.bmm(seated, matrices).view(-1, rows.shape[1], matrices.shape[2])
        return product.index_select(0, self.seats)


class DecodeMixer(Mixer):
    """One new token for each sample. A group's queries meet their prompt in one product."""

    def __init__(self, platform: Platform, cache: Cache, shape: DecodeShape, rows: Tensor) -> None:
        """A sample's row has its prompt's slot, its seat, the prompt's length and its own."""
        super().__init__(platform)
        self._cache, self._shape = cache, shape
        self._widths = [shape.prompt_tokens, shape.own_tokens]
        self._slots, self._seats, lengths, self._places = rows.unbind(1)
        self.positions = lengths + self._places
        in_prompt, in_sample = (torch.arange(width, device=rows.device) for width in self._widths)
        unseen = torch.cat([in_prompt >= lengths[:, None], in_sample > self._places[:, None]], 1)
        self._mask = torch.where(unseen, -torch.inf, 0.0)[:, None]
        self._seatings: dict[int, _Seating] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        samples, heads, dim = key.shape
        seating = self._seatings.get(heads) or self._seat(heads)
        prompt_keys, own_keys = self._extend(("keys", layer), key, seating)
        prompt_values, own_values = self._extend(("values", layer), value, seating)
        grouped = (query * scale).reshape(samples * heads, -1, dim)
        on_both = [seating.times(grouped, prompt_keys.mT), torch.bmm(grouped, own_keys.mT)]
        weights = (torch.cat(on_both, -1) + seating.mask).softmax(-1).to(query.dtype)
        on_prompt, on_own = weights.split_with_sizes(self._widths, -1)
        output = seating.times(on_prompt, prompt_values).add_(torch.bmm(on_own, own_values))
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

    def _seat(self, heads: int) -> _Seating:
        shape, each_head = self._shape, torch.arange(heads, device=self._slots.device)
        rows = torch.arange(shape.samples * heads, device=each_head.device)
        seats = (self._slots[:, None] * heads + each_head) * shape.seats + self._seats[:, None]
        self._seatings[heads] = _Seating(
            seats.flatten(),
            rows.new_zeros(shape.prompts * heads * shape.seats).scatter_(0, seats.flatten(), rows),
            rows * self._cache.shape.sample_tokens + self._places.repeat_interleave(heads),
            self._mask.repeat_interleave(heads, 0),
        )
        return self._seatings[heads]

    def _extend(
        self, name: tuple[str, int], new: Tensor, seating: _Seating
    ) -> tuple[Tensor, Tensor]:
        """Views of the prompts' and the samples' cache, as [slots x heads, tokens, dim]."""
        shape, (_, heads, dim) = self._shape, new.shape
        own, prompt = self._cache.sample_heads[name], self._cache.prompt_heads[name]
        own.view(-1, dim).index_copy_(0, seating.newest, new.reshape(-1, dim))
        return (
            prompt.flatten(0, 1)[: shape.prompts * heads, : shape.prompt_tokens],
            own.flatten(0, 1)[: shape.samples * heads, : shape.own_tokens],
        )

"""How tokens see each other while prompts are prefilled and while samples grow."""

from typing import NamedTuple

import torch
from torch import Tensor

from galley.packing.mixer import Mixer, PackedMixer
from galley.platform import Platform
from galley.platform.recurrent import convolution_state, delta_rule_step
from galley.platform.segments import Segments
from galley.rollout.builtin.cache import Cache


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


class DecodeMixer(Mixer):
    """One new token for each sample. A group's queries meet their prompt in one product."""

    def __init__(self, platform: Platform, cache: Cache, shape: DecodeShape, rows: Tensor) -> None:
        """A sample's row has its prompt's slot, its seat, the prompt's length and its own."""
        super().__init__(platform)
        self._cache, self._prompts, self._seats_a_prompt = cache, shape.prompts, shape.seats
        self._widths = [shape.prompt_tokens, shape.own_tokens]
        self._slots, self._seats, lengths, self._places = rows.unbind(1)
        self._rows, in_prompt, in_sample = (
            torch.arange(count, device=rows.device) for count in (len(rows), *self._widths)
        )
        self.positions = lengths + self._places
        unseen = torch.cat([in_prompt >= lengths[:, None], in_sample > self._places[:, None]], 1)
        self._unseen = unseen[:, None, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        prompt_keys, own_keys = self._extend(("keys", layer), key)
        prompt_values, own_values = self._extend(("values", layer), value)
        query = torch.unflatten(query * scale, 1, (key.shape[1], -1))
        scores = torch.cat([self._times_prompt(query, prompt_keys.mT), query @ own_keys.mT], -1)
        weights = scores.masked_fill_(self._unseen, -torch.inf).softmax(-1, dtype=torch.float32)
        on_prompt, on_own = torch.split(weights.to(query.dtype), self._widths, -1)
        return (self._times_prompt(on_prompt, prompt_values) + on_own @ own_values).flatten(1, 2)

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

    def _extend(self, name: tuple[str, int], new: Tensor) -> tuple[Tensor, Tensor]:
        own = self._cache.sample_heads[name]
        own[self._rows, :, self._places] = new
        prompt = self._cache.prompt_heads[name]
        return prompt[: self._prompts, :, : self._widths[0]], own[: len(new), :, : self._widths[1]]

    def _times_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each sample's [heads, group, n] times its prompt's [heads, n, m], which is not copied."""
        _, heads, group, width = rows.shape
        seated = rows.new_zeros(self._prompts, heads, self._seats_a_prompt, group, width)
        seated[self._slots, :, self._seats] = rows
        product = (seated.flatten(2, 3) @ matrices).view(*seated.shape[:-1], -1)
        return product[self._slots, :, self._seats]

"""Attention and recurrence over the cache, for prefill and for decoding."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from galley.errors import InputError
from galley.packing.mixer import CANNOT_REPLAY, Columns, Mixer, PackedMixer
from galley.platform import Platform
from galley.platform.kernels.convolution import final_states
from galley.platform.kernels.recurrent import DecayWeights
from galley.platform.kernels.segments import Segments
from galley.platform.transfers import upload
from galley.sampler.builtin.cache import ROUTES, Cache
from galley.sampler.builtin.decode_attention import DecodeAttention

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
        self._slots, offsets = upload(torch.tensor([slots, starts]), segments.device)
        self._token_slots = self._slots[segments.of_token]
        self.positions = segments.positions + offsets[segments.of_token]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self._write_heads(layer, key, value)
        return super().attend(layer, query, key, value, scale)

    def _convolve(self, layer: int, inputs: Tensor, weight: Tensor, silu: bool) -> Tensor:
        name = ("convolution", layer)
        initial = self._initial(name)
        states = final_states(inputs, weight.shape[1], self._segments, initial)
        self._cache.write_states(name, self._slots, states)
        return self._platform.convolution(inputs, weight, self._segments, silu, initial)

    def _delta_rule(
        self, layer: int, columns: Columns, decay_weights: DecayWeights | None
    ) -> Tensor:
        name = ("recurrence", layer)
        initial = self._initial(name)
        output, states = self._platform.delta_rule(*columns, self._segments, decay_weights, initial)
        self._cache.write_states(name, self._slots, states)
        return output

    def _initial(self, name: tuple[str, int]) -> Tensor | None:
        return None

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

    def _initial(self, name: tuple[str, int]) -> Tensor:
        return self._cache.prompt_states[name][self._slots]


class DecodeMixer(Mixer):
    """Computes a new token for each sample."""

    def __init__(self, platform: Platform, cache: Cache, attention: DecodeAttention) -> None:
        super().__init__(platform)
        self._cache, self._attention = cache, attention

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self._attention(layer, query, key, value, scale)

    def _convolve(self, layer: int, inputs: Tensor, weight: Tensor, silu: bool) -> Tensor:
        state = self._cache.sample_states["convolution", layer][: len(inputs)]
        return self._platform.convolution_step(inputs, weight, state, silu)

    def _delta_rule(
        self, layer: int, columns: Columns, decay_weights: DecayWeights | None
    ) -> Tensor:
        state = self._cache.sample_states["recurrence", layer][: len(columns[0])]
        return self._platform.delta_rule_step(columns, state, decay_weights)

    def keep_routes(self) -> None:
        places = self._attention.places
        samples = torch.arange(len(places), device=places.device)
        self._cache.sample_heads[ROUTES][samples, :, places] = _stacked(self.routes)


def _stacked(routes: list[Tensor]) -> Tensor:
    if not routes:
        raise InputError(CANNOT_REPLAY)
    return torch.stack(routes, 1).int()

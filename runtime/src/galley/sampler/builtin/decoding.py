"""The model's pass over one new token a sample: eagerly, or by replaying a recording."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from galley.model.causal import CausalModel
from galley.platform import Platform
from galley.sampler.base import Request
from galley.sampler.builtin.cache import Cache
from galley.sampler.builtin.mixers import DecodeMixer, DecodeShape
from galley.sampler.builtin.scheduler import Running

SHORTEST_RECORDED_TOKENS = 64


class Decoder:
    """A recording holds addresses, so it lasts only as long as its cache."""

    def __init__(
        self, model: CausalModel, platform: Platform, cache: Cache, requests: Mapping[int, Request]
    ) -> None:
        self._model, self._platform, self._cache, self._requests = model, platform, cache, requests
        self._device = model.head_weight.device
        self._records = platform.can_capture_graph(model.head_weight.dtype, model.has_experts)
        self._group_size = max(request.samples for request in requests.values())
        self._inputs: dict[DecodeShape, Tensor] = {}
        self._replays: dict[DecodeShape, Callable[[], Tensor]] = {}

    def __call__(self, batch: Sequence[Running]) -> Tensor:
        """Each sample's hidden state."""
        if not batch:
            return self._model.head_weight[:0]
        siblings: Counter[int] = Counter()
        rows = []
        for sample in batch:
            slot, prompt = sample.prompt_slot, self._requests[sample.request].prompt
            rows.append(
                (sample.tokens[-1], slot, siblings[slot], len(prompt), len(sample.tokens) - 1)
            )
            siblings[slot] += 1
        prompts, seats, prompt_tokens, own_tokens = (
            max(c) for c in list(zip(*rows, strict=True))[1:]
        )
        shape = DecodeShape(len(rows), prompts + 1, seats + 1, prompt_tokens, own_tokens + 1)
        if self._records:
            return self._replayed(rows, self._rounded(shape))[: len(batch)]
        return self._forward(torch.tensor(rows, device=self._device), shape)

    def _forward(self, rows: Tensor, shape: DecodeShape) -> Tensor:
        mixer = DecodeMixer(self._platform, self._cache, shape, rows[:, 1:])
        hidden: Tensor = self._model(rows[:, 0], mixer.positions, mixer)
        return hidden

    def _rounded(self, shape: DecodeShape) -> DecodeShape:
        room = self._cache.shape
        own_tokens = max(_power_of_two(shape.own_tokens), SHORTEST_RECORDED_TOKENS)
        return DecodeShape(
            min(_power_of_two(shape.samples), room.sample_slots),
            room.prompt_slots,
            self._group_size + 1,
            room.prompt_tokens,
            min(own_tokens, room.sample_tokens),
        )

    def _replayed(self, rows: list[tuple[int, int, int, int, int]], shape: DecodeShape) -> Tensor:
        # Fillers work in cache slots that no sample holds, and share a seat that none takes.
        filler = (0, 0, self._group_size, 1, 0)
        filled = torch.tensor(rows + [filler] * (shape.samples - len(rows)), device=self._device)
        if shape not in self._inputs:  # kernels tune and compile themselves on their first call
            self._inputs[shape] = filled
            return self._forward(filled, shape)
        inputs = self._inputs[shape].copy_(filled)
        if shape not in self._replays:
            self._replays[shape] = self._platform.record(lambda: self._forward(inputs, shape))
        return self._replays[shape]()


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()

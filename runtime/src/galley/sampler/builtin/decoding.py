"""Runs the model over each sample's newest token, eagerly or by replaying a captured graph."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from galley.model.causal import CausalModel
from galley.platform import Platform
from galley.platform.transfers import upload
from galley.sampler.builtin.cache import Cache
from galley.sampler.builtin.decode_attention import CacheWindow, DecodeAttention, DecodeShape
from galley.sampler.builtin.mixers import DecodeMixer
from galley.sampler.builtin.prefill import SHORTEST_PREFIX
from galley.sampler.builtin.scheduler import OpenSample, SharedPrompt

SHORTEST_CAPTURED_TOKENS = 64
# Eager decoding reads a few masked tokens too many, so that its views last for so many steps.
EAGER_TOKENS_MULTIPLE = 8
NO_SHAPE = DecodeShape(0, 0, 0, 0, 0)


class Decoder:
    """Decodes over one cache. Graphs hold addresses, so a resized cache needs a new decoder."""

    def __init__(self, model: CausalModel, platform: Platform, cache: Cache) -> None:
        self._model, self._platform, self.cache = model, platform, cache
        self._device = model.head_weight.device
        self._captures = platform.can_capture_graph(model.head_weight.dtype, model.has_experts)
        self._window = CacheWindow(cache, NO_SHAPE)
        self._widest = NO_SHAPE
        self._inputs: dict[DecodeShape, Tensor] = {}
        self._replays: dict[DecodeShape, Callable[[], Tensor]] = {}
        self._prompts: set[SharedPrompt] = set()
        self._common_tokens = 0

    def __call__(self, batch: Sequence[OpenSample]) -> Tensor:
        """Returns each sample's hidden state, which the next call may overwrite."""
        if not batch:
            self._widest = NO_SHAPE
            return self._model.head_weight[:0]
        siblings: Counter[int] = Counter()
        rows = []
        for sample in batch:
            slot, prompt = sample.prompt.slot, sample.prompt.tokens
            rows.append(
                (sample.tokens[-1], slot, siblings[slot], len(prompt), len(sample.tokens) - 1)
            )
            siblings[slot] += 1
        prompts, last_sibling, prompt_tokens, own_tokens = (
            max(c) for c in list(zip(*rows, strict=True))[1:]
        )
        shape = DecodeShape(len(rows), prompts + 1, last_sibling + 1, prompt_tokens, own_tokens + 1)
        if self._captures:
            return self._replayed(rows, self._captured_shape(shape))[: len(batch)]
        if (running := {sample.prompt for sample in batch}) != self._prompts:
            self._prompts, self._common_tokens = running, _common_tokens(running)
        first = min(siblings)  # the slots before it are left from samples that have finished
        own_tokens = shape.own_tokens + -shape.own_tokens % EAGER_TOKENS_MULTIPLE
        shape = shape._replace(
            prompts=shape.prompts - first,
            own_tokens=min(own_tokens, self.cache.shape.sample_tokens),
            first_slot=first,
            common_tokens=self._common_tokens,
        )
        return self._forward(upload(torch.tensor(rows), self._device), shape)

    def _forward(self, rows: Tensor, shape: DecodeShape) -> Tensor:
        if shape != self._window.shape:
            self._window = CacheWindow(self.cache, shape)
        attention = DecodeAttention(self._window, rows[:, 1:])
        mixer = DecodeMixer(self._platform, self.cache, attention)
        hidden: Tensor = self._model(rows[:, 0], attention.positions, mixer)
        if self.cache.keeps_routes:
            mixer.keep_routes()
        return hidden

    def _captured_shape(self, shape: DecodeShape) -> DecodeShape:
        """Rounds a shape up, so that few graphs serve all batches.

        What concerns the prompts does not shrink until the batch has been empty.
        """
        room = self.cache.shape
        self._widest = widest = DecodeShape._make(map(max, self._widest, shape))
        return DecodeShape(
            min(_power_of_two(shape.samples), room.sample_slots),
            min(_power_of_two(widest.prompts), room.prompt_slots),
            _power_of_two(widest.group_size) + 1,
            min(_captured_tokens(widest.prompt_tokens), room.prompt_tokens),
            min(_captured_tokens(shape.own_tokens), room.sample_tokens),
        )

    def _replayed(self, rows: list[tuple[int, int, int, int, int]], shape: DecodeShape) -> Tensor:
        # Padding rows use cache slots that no sample holds, and a spare place in the first group.
        padding = (0, 0, shape.group_size - 1, 1, 0)
        padded = upload(torch.tensor(rows + [padding] * (shape.samples - len(rows))), self._device)
        if shape not in self._inputs:  # kernels tune and compile themselves on their first call
            self._inputs[shape] = padded
            return self._forward(padded, shape)
        inputs = self._inputs[shape].copy_(padded)
        if shape not in self._replays:
            self._replays[shape] = self._platform.record(lambda: self._forward(inputs, shape))
        return self._replays[shape]()


def _common_tokens(prompts: Collection[SharedPrompt]) -> int:
    """Returns how many first tokens all these prompts share, if it pays to read them only once.

    It pays once a group's episodes have parted, since each then has a copy of the system prompt.
    """
    if len(prompts) == len({prompt.group for prompt in prompts}):
        return 0
    sequences = [prompt.tokens for prompt in prompts]
    first, last = min(sequences), max(sequences)
    length = next((n for n, token in enumerate(first) if token != last[n]), len(first))
    return length if length >= SHORTEST_PREFIX else 0


def _captured_tokens(tokens: int) -> int:
    return max(_power_of_two(tokens), SHORTEST_CAPTURED_TOKENS)


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()

"""The sampler's memory: each prompt's keys once, and each sample's own."""

import bisect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from galley.errors import InputError
from galley.sampler.base import Request

# Beyond this a batch gains little speed, and its logits take much memory.
MOST_SAMPLES = 512


@dataclass(frozen=True)
class CacheShape:
    prompt_slots: int
    prompt_tokens: int
    sample_slots: int
    sample_tokens: int


class Cache:
    """Tensors appear when a layer first writes, so the cache needs no knowledge of the model."""

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self.prompt_heads: dict[tuple[str, int], Tensor] = {}
        """By kind (keys or values) and layer: [slots, heads, tokens, dim]."""
        self.sample_heads: dict[tuple[str, int], Tensor] = {}
        self.prompt_states: dict[tuple[str, int], Tensor] = {}
        """By kind (convolution or recurrence) and layer: [slots, ...], the same at any length."""
        self.sample_states: dict[tuple[str, int], Tensor] = {}

    def write_prompts(
        self, name: tuple[str, int], slots: Tensor, places: Tensor, new: Tensor
    ) -> None:
        if name not in self.prompt_heads:
            shape, (_, heads, dim) = self.shape, new.shape
            # Zeros, since a masked NaN in unused memory would still spoil a product.
            self.prompt_heads[name] = new.new_zeros(
                shape.prompt_slots, heads, shape.prompt_tokens, dim
            )
            self.sample_heads[name] = new.new_zeros(
                shape.sample_slots, heads, shape.sample_tokens, dim
            )
        self.prompt_heads[name][slots, :, places] = new

    def write_states(self, name: tuple[str, int], slots: Tensor, new: Tensor) -> None:
        if name not in self.prompt_states:
            self.prompt_states[name] = new.new_zeros(self.shape.prompt_slots, *new.shape[1:])
            self.sample_states[name] = new.new_zeros(self.shape.sample_slots, *new.shape[1:])
        self.prompt_states[name][slots] = new

    def fork(self, prompt_slots: list[int], first_slot: int) -> None:
        """Starts the samples from `first_slot` on, each with a copy of its prompt's states."""
        for name, states in self.sample_states.items():
            states[first_slot:][: len(prompt_slots)] = self.prompt_states[name][prompt_slots]

    def move_samples(self, moves: Mapping[int, int], tokens: int) -> None:
        if moves:
            old, new = torch.tensor(list(moves)), torch.tensor(list(moves.values()))
            for heads in self.sample_heads.values():
                heads[new, :, :tokens] = heads[old, :, :tokens]
            for states in self.sample_states.values():
                states[new] = states[old]

    def bytes_at(self, shape: CacheShape) -> int:
        """What a cache of the same model would take in another shape."""
        token_bytes = sum(heads[0, :, 0].nbytes for heads in self.prompt_heads.values())
        tokens = shape.prompt_slots * shape.prompt_tokens + shape.sample_slots * shape.sample_tokens
        state_bytes = sum(states[0].nbytes for states in self.prompt_states.values())
        return token_bytes * tokens + state_bytes * (shape.prompt_slots + shape.sample_slots)


def fit_cache(
    probe: Cache, requests: Collection[Request], new_tokens: int, budget: int
) -> CacheShape:
    """The shape with the most samples that stays within `budget` bytes."""
    longest_prompt = max(len(request.prompt) for request in requests)
    smallest_group = min(request.samples for request in requests)

    def shape(samples: int) -> CacheShape:
        # Twice what full groups need, because a group's last sample holds on to its prompt.
        prompts = min(len(requests), samples, 2 * math.ceil(samples / smallest_group))
        return CacheShape(prompts, longest_prompt, samples, new_tokens - 1)

    wanted = range(1, min(sum(request.samples for request in requests), MOST_SAMPLES) + 1)
    samples = bisect.bisect_right(wanted, budget, key=lambda count: probe.bytes_at(shape(count)))
    if not samples:
        raise InputError(
            f"One sample of {longest_prompt} + {new_tokens} tokens needs "
            f"{probe.bytes_at(shape(1)) / 2**30:.3g} GiB of cache. Raise rollout.cache_gib, or "
            "lower rollout.max_new_tokens."
        )
    return shape(samples)

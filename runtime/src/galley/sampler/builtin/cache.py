"""The sampler's memory: each prompt's keys once, and each sample's own."""

import bisect
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from galley.plan.sampler_memory import CACHE_GROWTH
from galley.platform.transfers import upload

# Beyond this a batch gains little speed, and its logits take much memory.
MAX_SAMPLES = 512

Tensors = dict[tuple[str, int], Tensor]
"""Each kind and layer has a tensor."""
HIDDEN = ("hidden", -1)
ROUTES = ("routes", -1)
"""Routes are kept like keys, with a head for each layer, so that they follow a shared prefix."""


class CacheShape(NamedTuple):
    prompt_slots: int
    prompt_tokens: int
    sample_slots: int
    sample_tokens: int

    def covers(self, other: "CacheShape") -> bool:
        return all(has >= needs for has, needs in zip(self, other, strict=True))


class Cache:
    """Makes each tensor when a layer first writes it, and so needs no knowledge of the model."""

    def __init__(self, shape: CacheShape, *, keeps_routes: bool = False) -> None:
        self.shape, self.keeps_routes = shape, keeps_routes
        self.prompt_heads: Tensors = {}
        """Each kind (keys or values) and layer has a tensor of [slots, heads, tokens, dim]."""
        self.sample_heads: Tensors = {}
        self.prompt_states: Tensors = {}
        """Each kind (convolution or recurrence) and layer has [slots, ...], at any length."""
        self.sample_states: Tensors = {}
        self._prompt_hidden: Tensor | None = None

    def write_prompts(
        self, name: tuple[str, int], slots: Tensor, places: Tensor, new: Tensor
    ) -> None:
        self._prompt_heads(name, new[0])[slots, :, places] = new

    def write_states(self, name: tuple[str, int], slots: Tensor | int, new: Tensor) -> None:
        if name not in self.prompt_states:
            self.prompt_states[name] = new.new_zeros(self.shape.prompt_slots, *new.shape[1:])
            self.sample_states[name] = new.new_zeros(self.shape.sample_slots, *new.shape[1:])
        self.prompt_states[name][slots] = new

    def write_hidden(self, slots: list[int], new: Tensor) -> None:
        """Keeps each prompt's last hidden state, from which its samples draw their first token."""
        if self._prompt_hidden is None:
            self._prompt_hidden = new.new_empty(self.shape.prompt_slots, new.shape[1])
        self._prompt_hidden[self._indices(slots)] = new

    def heads_of_prompt(self, slot: int, start: int, end: int) -> Tensors:
        return {name: heads[slot, :, start:end] for name, heads in self.prompt_heads.items()}

    def heads_of_sample(self, slot: int, start: int, end: int) -> Tensors:
        return {name: heads[slot, :, start:end] for name, heads in self.sample_heads.items()}

    def routes(self, prompt_slot: int, prompt_tokens: int, slot: int, own_tokens: int) -> Tensor:
        """Returns the experts of a sample's prompt and own inputs, as [tokens, layers, top-k]."""
        of_prompt = self.prompt_heads[ROUTES][prompt_slot, :, :prompt_tokens]
        return torch.cat([of_prompt, self.sample_heads[ROUTES][slot, :, :own_tokens]], 1).transpose(
            0, 1
        )

    def states_of_prompt(self, slot: int) -> Tensors:
        """Returns the recurrent states and the hidden state after the slot's last token."""
        assert self._prompt_hidden is not None
        states = {name: states[slot] for name, states in self.prompt_states.items()}
        return states | {HIDDEN: self._prompt_hidden[slot]}

    def states_of_sample(self, slot: int, hidden: Tensor) -> Tensors:
        states = {name: states[slot] for name, states in self.sample_states.items()}
        return states | {HIDDEN: hidden}

    def restore(self, slot: int, start: int, runs: Sequence[Tensors], states: Tensors) -> None:
        """Gives a prompt's slot consecutive runs of keys and values, and the states after them."""
        for name in runs[0]:
            new = torch.cat([run[name] for run in runs], 1)
            self._prompt_heads(name, new[:, 0])[slot, :, start : start + new.shape[1]] = new
        for name, state in states.items():
            if name == HIDDEN:
                self.write_hidden([slot], state[None].clone())  # it may be another slot's
            else:
                self.write_states(name, slot, state[None])

    def fork(self, prompt_slots: list[int], first_slot: int) -> Tensor:
        """Gives new samples their prompts' states, and returns the prompts' last hidden states."""
        assert self._prompt_hidden is not None
        slots = self._indices(prompt_slots)
        for name, states in self.sample_states.items():
            states[first_slot:][: len(slots)] = self.prompt_states[name][slots]
        return self._prompt_hidden[slots]

    def resize(self, shape: CacheShape) -> None:
        """Changes the shape one tensor at a time, so that two whole caches never exist at once."""
        assert self._prompt_hidden is not None
        self.shape = shape
        self._prompt_hidden = _resized(self._prompt_hidden, shape.prompt_slots)
        tables = [
            (self.prompt_heads, shape.prompt_slots, shape.prompt_tokens),
            (self.sample_heads, shape.sample_slots, shape.sample_tokens),
            (self.prompt_states, shape.prompt_slots, None),
            (self.sample_states, shape.sample_slots, None),
        ]
        for name in [*self.prompt_heads, *self.prompt_states]:
            for tensors, slots, tokens in tables:
                if name in tensors:
                    tensors[name] = _resized(tensors[name], slots, tokens)

    def move_samples(self, moves: Mapping[int, int], tokens: int) -> None:
        if moves:
            old, new = self._indices(list(moves)), self._indices(list(moves.values()))
            for heads in self.sample_heads.values():
                heads[new, :, :tokens] = heads[old, :, :tokens]
            for states in self.sample_states.values():
                states[new] = states[old]

    def bytes_at(self, shape: CacheShape) -> int:
        """Returns the size that a cache of the same model would have in another shape."""
        token_bytes = sum(heads[0, :, 0].nbytes for heads in self.prompt_heads.values())
        tokens = shape.prompt_slots * shape.prompt_tokens + shape.sample_slots * shape.sample_tokens
        state_bytes = sum(states[0].nbytes for states in self.prompt_states.values())
        return token_bytes * tokens + state_bytes * (shape.prompt_slots + shape.sample_slots)

    def _indices(self, slots: list[int]) -> Tensor:
        """Returns the slots on the cache's device. Indexing by a list would wait for it."""
        assert self._prompt_hidden is not None
        return upload(torch.tensor(slots), self._prompt_hidden.device)

    def _prompt_heads(self, name: tuple[str, int], token: Tensor) -> Tensor:
        if name not in self.prompt_heads:
            shape, (heads, dim) = self.shape, token.shape
            # Zeros, since a masked NaN in unused memory would still spoil a product.
            self.prompt_heads[name] = token.new_zeros(
                shape.prompt_slots, heads, shape.prompt_tokens, dim
            )
            self.sample_heads[name] = token.new_zeros(
                shape.sample_slots, heads, shape.sample_tokens, dim
            )
        return self.prompt_heads[name]


@dataclass(frozen=True)
class CacheBudget:
    """Chooses shapes for the cache that stay within `limit` bytes."""

    probe: Cache
    """The cache of a single token shows what any other will take."""
    limit: int

    def best_shape(
        self, group_sizes: Collection[int], prompt_tokens: int, new_tokens: int
    ) -> CacheShape | None:
        """Returns the shape that runs most of these samples at once, or None if not one fits."""
        smallest_group = min(group_sizes)

        def shape(samples: int) -> CacheShape:
            # Twice what full groups need, because a group's last sample holds on to its prompt.
            prompts = min(len(group_sizes), samples, 2 * math.ceil(samples / smallest_group))
            return CacheShape(prompts, prompt_tokens, samples, new_tokens - 1)

        wanted = range(1, min(sum(group_sizes), MAX_SAMPLES) + 1)
        samples = bisect.bisect_right(
            wanted, self.limit, key=lambda count: self.probe.bytes_at(shape(count))
        )
        return shape(samples) if samples else None

    def regrow(self, present: CacheShape, best: CacheShape, must_change: bool) -> CacheShape:
        """Returns the shape for a cache that is in use, once new requests have made `best` best."""
        for factor in (CACHE_GROWTH, 1):
            grown = CacheShape._make(
                has if needs <= has else max(needs, math.ceil(factor * has))
                for has, needs in zip(present, best, strict=True)
            )
            samples = min(grown.sample_slots, MAX_SAMPLES)
            grown = grown._replace(
                sample_slots=samples, prompt_slots=min(grown.prompt_slots, samples)
            )
            if self.probe.bytes_at(grown) <= self.limit:
                return grown
        # At the limit, one dimension grows only at another's cost. A small gain is not worth it.
        gains_much = best.sample_slots >= CACHE_GROWTH * present.sample_slots
        return best if must_change or gains_much else present


def _resized(old: Tensor, slots: int, tokens: int | None = None) -> Tensor:
    """Returns a copy that is cut, or padded with zeros, to so many slots and tokens."""
    shape = [slots, *old.shape[1:]]
    if tokens is not None:
        shape[2] = tokens
    if shape == list(old.shape):
        return old
    new, common = old.new_zeros(shape), tuple(map(slice, map(min, shape, old.shape)))
    new[common] = old[common]
    return new

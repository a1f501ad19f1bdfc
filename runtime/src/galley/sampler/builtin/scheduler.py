"""Decides which samples are in the batch. It handles no tensors."""

import heapq
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from random import Random

from galley.sampler.builtin.cache import CacheShape
from galley.sampler.engine import Request


@dataclass(eq=False)
class SharedPrompt:
    """Stands for a prompt that is prefilled once, for all the samples of a group that have it."""

    group: int
    tokens: tuple[int, ...]
    open_samples: int = 0
    slot: int = -1
    """It is -1 while the prompt is not in the cache."""


@dataclass(eq=False)
class OpenSample:
    """Holds a request that waits or runs, and the tokens that it has so far."""

    request: Request
    prompt: SharedPrompt
    randomness: Random
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    support: list[int] = field(default_factory=list)


class Scheduler:
    """Admits samples in order of arrival.

    A sample's place in `batch` is its cache slot. A prompt keeps its slot until its last sample
    has ended.
    """

    def __init__(self) -> None:
        self.batch: list[OpenSample] = []
        self.waiting: deque[OpenSample] = deque()
        self._prompts: dict[tuple[int, tuple[int, ...]], SharedPrompt] = {}
        self._free_prompt_slots: list[int] = []
        self._shape = CacheShape(0, 0, 0, 0)

    @property
    def prompts(self) -> Collection[SharedPrompt]:
        return self._prompts.values()

    def add(self, requests: Sequence[Request]) -> None:
        """Queues the requests, with those that share a prompt next to each other."""
        by_prompt: dict[SharedPrompt, list[OpenSample]] = {}
        for request in requests:
            key = request.group, request.prompt
            prompt = self._prompts.setdefault(key, SharedPrompt(*key))
            prompt.open_samples += 1
            randomness = Random(request.seed)
            for _ in range(request.resumed_tokens):  # each token has used one number
                randomness.random()
            by_prompt.setdefault(prompt, []).append(OpenSample(request, prompt, randomness))
        for samples in by_prompt.values():
            self.waiting += samples

    def use_cache(self, shape: CacheShape, *, is_empty: bool) -> None:
        """Takes note of a new cache, or of the present one's new shape."""
        for prompt in self.prompts if is_empty else ():
            prompt.slot = -1
        taken = {prompt.slot for prompt in self.prompts}
        self._free_prompt_slots = [slot for slot in range(shape.prompt_slots) if slot not in taken]
        self._shape = shape

    def fits_in(self, shape: CacheShape) -> bool:
        """Returns True if a cache of this shape has every slot that is now in use."""
        has_prompts = all(prompt.slot < shape.prompt_slots for prompt in self.prompts)
        return has_prompts and len(self.batch) <= shape.sample_slots

    def next_is_too_long(self) -> bool:
        """Returns True if the first waiting sample needs longer slots than the cache has."""
        request, shape = self.waiting[0].request, self._shape
        return (
            len(request.prompt) > shape.prompt_tokens
            or request.params.max_new_tokens - 1 > shape.sample_tokens
        )

    def can_admit(self) -> bool:
        if not self.waiting or len(self.batch) == self._shape.sample_slots:
            return False
        has_prompt_slot = self.waiting[0].prompt.slot >= 0 or bool(self._free_prompt_slots)
        return has_prompt_slot and not self.next_is_too_long()

    def admit(self) -> tuple[list[SharedPrompt], list[OpenSample]]:
        """Fills the batch. Returns the prompts to prefill, and the samples that joined."""
        to_prefill, running = [], len(self.batch)
        while self.can_admit():
            self.batch.append(self.waiting.popleft())
            if (prompt := self.batch[-1].prompt).slot < 0:
                prompt.slot = heapq.heappop(self._free_prompt_slots)
                to_prefill.append(prompt)
        return to_prefill, self.batch[running:]

    def drop_waiting(self, request_ids: Collection[int]) -> None:
        for sample in self.waiting:
            if sample.request.id in request_ids:
                self._release(sample.prompt)
        self.waiting = deque(s for s in self.waiting if s.request.id not in request_ids)

    def retire(self, slots: list[int]) -> dict[int, int]:
        """Removes these samples. Returns the moves, old slot to new, that close the gaps."""
        for slot in slots:
            self._release(self.batch[slot].prompt)
        size = len(self.batch) - len(slots)
        beyond = sorted(set(range(size, len(self.batch))) - set(slots))
        moves = dict(zip(beyond, (slot for slot in slots if slot < size), strict=True))
        for old, new in moves.items():
            self.batch[new] = self.batch[old]
        del self.batch[size:]
        return moves

    def _release(self, prompt: SharedPrompt) -> None:
        prompt.open_samples -= 1
        if not prompt.open_samples:
            del self._prompts[prompt.group, prompt.tokens]
            if prompt.slot >= 0:
                heapq.heappush(self._free_prompt_slots, prompt.slot)

"""Decides which samples are in the batch. It handles no tensors."""

import heapq
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random

from galley.sampler.base import Request
from galley.seeds import derive_seed


@dataclass
class Running:
    """A sample that is being generated."""

    request: int
    index: int
    prompt_slot: int
    randomness: Random
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    support: list[int] = field(default_factory=list)


class Scheduler:
    """A sample's place in `batch` is its cache slot; a prompt keeps one until its group ends."""

    def __init__(
        self, requests: Mapping[int, Request], prompt_slots: int, sample_slots: int
    ) -> None:
        self.batch: list[Running] = []
        self._requests = requests
        self._waiting = deque((key, i) for key, r in requests.items() for i in range(r.samples))
        self._unfinished = Counter(key for key, _ in self._waiting)
        self._free_prompt_slots = list(range(prompt_slots))
        self._prompt_slots: dict[int, int] = {}
        self._sample_slots = sample_slots

    @property
    def busy(self) -> bool:
        return bool(self.batch or self._waiting)

    def admit(self) -> tuple[dict[int, int], list[Running]]:
        """Fills the batch. Returns the slots of requests to prefill, and who joined."""
        to_prefill: dict[int, int] = {}
        joined: list[Running] = []
        while self._waiting and len(self.batch) + len(joined) < self._sample_slots:
            request, index = self._waiting[0]
            if request not in self._prompt_slots:
                if not self._free_prompt_slots:
                    break
                slot = heapq.heappop(self._free_prompt_slots)
                self._prompt_slots[request] = to_prefill[request] = slot
            randomness = Random(derive_seed(self._requests[request].seed, index))
            joined.append(Running(request, index, self._prompt_slots[request], randomness))
            self._waiting.popleft()
        self.batch += joined
        return to_prefill, joined

    def retire(self, slots: list[int]) -> dict[int, int]:
        """Removes these samples. Returns the moves, old slot to new, that close the gaps."""
        for request in (self.batch[slot].request for slot in slots):
            self._unfinished[request] -= 1
            if not self._unfinished[request]:
                heapq.heappush(self._free_prompt_slots, self._prompt_slots.pop(request))
        size = len(self.batch) - len(slots)
        beyond = sorted(set(range(size, len(self.batch))) - set(slots))
        moves = dict(zip(beyond, (slot for slot in slots if slot < size), strict=True))
        for old, new in moves.items():
            self.batch[new] = self.batch[old]
        del self.batch[size:]
        return moves

"""Brings prompts into the cache, and computes only the tokens that are not to be had already."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from galley.model.causal import CausalModel
from galley.platform import Platform
from galley.platform.kernels.segments import Segments
from galley.platform.transfers import upload
from galley.sampler.builtin.cache import Cache, Tensors
from galley.sampler.builtin.mixers import ContinuingMixer, PrefillMixer
from galley.sampler.builtin.prefixes import CacheNode, PrefixCache
from galley.sampler.builtin.scheduler import OpenSample, SharedPrompt

# Sharing a prefix costs a copy of each layer's cache, and often one more pass through the model.
SHORTEST_PREFIX = 32


class Piece(NamedTuple):
    """Holds the tokens that follow the first `start` in a prompt's slot."""

    slot: int
    start: int
    tokens: tuple[int, ...]


def compute(model: CausalModel, platform: Platform, cache: Cache, row: Sequence[Piece]) -> None:
    """Runs the model over a packed row. Either all its pieces begin a prompt, or none does."""
    device = model.head_weight.device
    slots, starts = [piece.slot for piece in row], [piece.start for piece in row]
    segments = Segments(tuple(len(piece.tokens) for piece in row), (None,) * len(row), device)
    tokens = upload(torch.tensor([token for piece in row for token in piece.tokens]), device)
    mixer = (ContinuingMixer if starts[0] else PrefillMixer)(
        platform, segments, cache, slots, starts
    )
    cache.write_hidden(slots, model(tokens, mixer.positions, mixer)[segments.last_tokens])
    if cache.keeps_routes:
        mixer.keep_routes()


def rows(pieces: Sequence[Piece], limit: int) -> Iterator[list[Piece]]:
    """Deals pieces into rows of at most `limit` tokens. A longer piece is a row by itself."""
    for kind in ([p for p in pieces if not p.start], [p for p in pieces if p.start]):
        row: list[Piece] = []
        tokens = 0
        for piece in kind:
            tokens += len(piece.tokens)
            if row and tokens > limit:
                yield row
                row, tokens = [], len(piece.tokens)
            row.append(piece)
        if row:
            yield row


def keep_finished(
    prefixes: PrefixCache, cache: Cache, samples: Mapping[int, OpenSample], hidden: Tensor
) -> None:
    """Keeps the prompts and responses in these slots, for requests that go on from either."""

    def heads(prompt: SharedPrompt, slot: int, node: CacheNode) -> Tensors:
        if node.end <= (length := len(prompt.tokens)):
            return cache.heads_of_prompt(prompt.slot, node.start, node.end)
        return cache.heads_of_sample(slot, node.start - length, node.end - length)

    # The model has not read a response's last token.
    read = {slot: (*s.prompt.tokens, *s.tokens[:-1]) for slot, s in samples.items()}
    read = {slot: tokens for slot, tokens in read.items() if len(tokens) >= SHORTEST_PREFIX}
    for slot, tokens in read.items():  # all the splits come first, while they have nothing to copy
        prefixes.path(samples[slot].prompt.tokens)
        prefixes.path(tokens)
    for slot, tokens in read.items():
        prompt = samples[slot].prompt
        states = {
            len(prompt.tokens): cache.states_of_prompt(prompt.slot),
            len(tokens): cache.states_of_sample(slot, hidden[slot]),
        }
        prefixes.keep(prefixes.path(tokens), states, partial(heads, prompt, slot))


class Prefill:
    """Fills the slots of new prompts, one level of their prefix tree at a time.

    One prompt computes a shared prefix in its own slot, and the others copy it from there. So
    prompts that are in the cache together share even when the tree has no room to keep anything.
    """

    def __init__(
        self,
        prefixes: PrefixCache,
        cache: Cache,
        new: Sequence[SharedPrompt],
        prompts: Collection[SharedPrompt],
        is_recurrent: bool,
    ) -> None:
        """`prompts` are all those of open samples. The `new` ones have slots that are yet empty."""
        self._prefixes, self._cache, self._is_recurrent = prefixes, cache, is_recurrent
        self._done = dict.fromkeys(new, 0)
        self._holders: dict[CacheNode, SharedPrompt] = {}  # whose slot has a node's keys and values
        self._stopped: dict[CacheNode, SharedPrompt] = {}  # and whose has the states after it
        admitted = [prompt for prompt in prompts if prompt.slot >= 0]
        # The next in the queue show where they will branch off, and so where to keep a state.
        queued = islice((prompt for prompt in prompts if prompt.slot < 0), len(admitted))
        prefixes.prune()
        for prompt in (*queued, *admitted):  # all the splits come first, since they change paths
            prefixes.path(prompt.tokens)
        self._paths = {prompt: prefixes.path(prompt.tokens) for prompt in admitted}
        for prompt in admitted:
            if prompt not in self._done:
                self._reach(prompt, self._paths[prompt][-1])

    def levels(self) -> Iterator[list[Piece]]:
        """Yields pieces, which the caller must compute before it takes the next ones."""
        done = self._done
        while level := self._next_level():
            yield [Piece(p.slot, done[p], p.tokens[done[p] : n.end]) for n, p in level.items()]
            for node, prompt in level.items():
                self._reach(prompt, node)
                if node.children:
                    states = {node.end: self._cache.states_of_prompt(prompt.slot)}
                    self._prefixes.keep(self._paths[prompt], states)

    def _next_level(self) -> dict[CacheNode, SharedPrompt]:
        """Returns the nodes to reach next, each with the one prompt that is to compute it."""
        level: dict[CacheNode, SharedPrompt] = {}
        for prompt, path in self._paths.items():
            if self._done[prompt] < len(prompt.tokens):
                self._restore(prompt)
            if (done := self._done[prompt]) < len(prompt.tokens):
                stop = next((node for node in path if node.end >= done + SHORTEST_PREFIX), path[-1])
                level.setdefault(stop, prompt)
        return level

    def _reach(self, prompt: SharedPrompt, node: CacheNode) -> None:
        self._done[prompt], self._stopped[node] = node.end, prompt
        self._holders |= {n: prompt for n in self._paths[prompt] if n.end <= node.end}

    def _restore(self, prompt: SharedPrompt) -> None:
        """Copies as much more of a prompt into its slot as the tree and the other slots have."""
        cache, holders, length = self._cache, self._holders, len(prompt.tokens)
        missing = (node for node in self._paths[prompt] if node.end > self._done[prompt])
        nodes = list(takewhile(lambda node: node.heads or node in holders, missing))
        while nodes and self._is_recurrent and not self._states_after(nodes[-1]):
            nodes.pop()  # a recurrence can go on only from a state
        if not nodes or (end := nodes[-1].end) < min(SHORTEST_PREFIX, length):
            return
        states = self._states_after(nodes[-1])
        runs = [n.heads or cache.heads_of_prompt(holders[n].slot, n.start, n.end) for n in nodes]
        cache.restore(prompt.slot, nodes[0].start, runs, states)
        # Without the states, a prompt's last token is computed again for its hidden state.
        self._done[prompt] = end if states else min(end, length - 1)

    def _states_after(self, node: CacheNode) -> Tensors:
        if (prompt := self._stopped.get(node)) and self._done[prompt] == node.end:
            return self._cache.states_of_prompt(prompt.slot)
        return node.states

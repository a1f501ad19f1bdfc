"""Packs samples into one row of tokens. This is the only place that shifts tokens to targets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from galley.packing.tree import PrefixTree
from galley.platform.kernels.segments import Segments
from galley.platform.transfers import upload

Span = tuple[int, int]
Routes = NDArray[np.unsignedinteger]
"""Holds the experts of each token, as [tokens, layers, top-k]."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """A prompt and one response to it, as token ids."""

    prompt: tuple[int, ...]
    response: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    """True at the response tokens that are scored. Per-token results cover these tokens only."""
    support: NDArray[np.int64] | None = None
    """The number of candidates that top-k and top-p left for each response token."""
    routes: Routes | None = None
    """The experts that the sampler chose for each input, under `trainer.routing_replay`."""

    @property
    def scored_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def own_tokens(self) -> int:
        """Returns how many response tokens are inputs: all but the last, which predicts nothing."""
        return len(self.response) - 1

    @property
    def input_tokens(self) -> int:
        return len(self.prompt) + self.own_tokens

    def problem(self, vocabulary: int) -> str | None:
        """Says why a model with so many tokens cannot score this sample, if it cannot."""
        if not (len(self.prompt) and len(self.response) == len(self.loss_mask) > 0):
            return "needs a prompt, a response, and a loss_mask as long as the response"
        if self.routes is not None and len(self.routes) != self.input_tokens:
            return (
                f"has routes for {len(self.routes)} tokens, and {self.input_tokens} inputs. "
                "Set routes to None in a sample whose tokens you change"
            )
        used = np.asarray(self.response if self.loss_mask[-1] else self.response[:-1])
        for token in (min(self.prompt), max(self.prompt), used.min(initial=0), used.max(initial=0)):
            if not 0 <= token < vocabulary:
                return (
                    f"has the token {token}, and the model's are 0 to {vocabulary - 1}. "
                    "To leave a token out of the loss, set its loss_mask to False"
                )
        return None

    def inputs(self) -> NDArray[np.int32]:
        """Returns the tokens that go through the model."""
        prompt = np.fromiter(self.prompt, np.int32, len(self.prompt))
        return np.concatenate([prompt, self.response[:-1]], dtype=np.int32)


class Replay(NamedTuple):
    """Holds the routes of a batch's tokens. Padding has none, nor has a sample made by hand."""

    routes: Routes
    has_route: NDArray[np.bool_]

    def extended(self, tokens: int) -> "Replay":
        routes = np.pad(self.routes, ((0, tokens), (0, 0), (0, 0)))
        return Replay(routes, np.pad(self.has_route, (0, tokens)))


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch as one row of segments, in which samples may share their prefixes."""

    tokens: Tensor
    segments: Segments
    targets: Tensor
    """The scored tokens, one sample after another."""
    sources: Tensor
    """The index in `tokens` whose output predicts each target."""
    support: Tensor | None
    target_counts: tuple[int, ...]
    spans: tuple[tuple[Span, ...], ...]
    """Lists where in `tokens` each sample's inputs are, in their order."""
    computed_tokens: int
    """Counts the tokens that are not padding."""
    replay: Replay | None = None

    @property
    def max_support(self) -> int | None:
        return int(self.support.max()) if self.support is not None and len(self.support) else None

    def to(self, device: torch.device) -> Self:
        """Moves the batch, and widens its tensors. They are sent to the ranks as int32."""
        on_host = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        joined = upload(torch.cat(list(on_host.values())), device, torch.int64)
        tensors = dict(zip(on_host, joined.split(list(map(len, on_host.values()))), strict=True))
        return replace(self, segments=replace(self.segments, device=device), **tensors)

    def predicted_from(self, span: slice) -> tuple[Self, Tensor]:
        """Keeps the targets whose sources are in `span`, and returns their places among all.

        The sources then count from the span's start. `target_counts` still counts all the targets.
        """
        own = ((self.sources >= span.start) & (self.sources < span.stop)).nonzero()[:, 0]
        support = None if self.support is None else self.support[own]
        sources, targets = self.sources[own] - span.start, self.targets[own]
        return replace(self, sources=sources, targets=targets, support=support), own

    def extended(self, length: int) -> Self:
        """Returns the batch padded to `length` tokens by one more segment."""
        if not (missing := length - len(self.tokens)):
            return self
        return replace(
            self,
            replay=self.replay and self.replay.extended(missing),
            tokens=torch.cat([self.tokens, self.tokens.new_zeros(missing)]),
            segments=Segments((*self.segments.lengths, missing), (*self.segments.parents, None)),
        )


def pack(tree: PrefixTree, multiple: int = 1) -> PackedBatch:
    """Lays a tree out as one row, with a segment for each node."""
    nodes, starts = tree.nodes, list(accumulate((n.length for n in tree.nodes), initial=0))
    spans = [
        tuple(
            (starts[i], starts[i] + min(nodes[i].end, sample.input_tokens) - nodes[i].start)
            for i in tree.path(number)
        )
        for number, sample in enumerate(tree.samples)
    ]
    rows = [node.tokens for node in nodes]
    segments = Segments(tuple(map(len, rows)), tuple(node.parent for node in nodes))
    return _batch(tree.samples, rows, segments, spans, multiple)


def pad(samples: Sequence[Sample], multiple: int = 1) -> PackedBatch:
    """Gives each sample its own copy of its prefix, and right-pads all to the longest."""
    longest = max((sample.input_tokens for sample in samples), default=0)
    longest += -longest % multiple
    padding = tuple(longest - sample.input_tokens for sample in samples)
    rows = [np.pad(sample.inputs(), (0, n)) for sample, n in zip(samples, padding, strict=True)]
    spans = [((row * longest, (row + 1) * longest - n),) for row, n in enumerate(padding)]
    segments = Segments((longest,) * len(rows), (None,) * len(rows), padding=padding)
    return _batch(samples, rows, segments, spans, multiple)


def _batch(
    samples: Sequence[Sample],
    rows: list[NDArray[np.int32]],
    segments: Segments,
    spans: Sequence[tuple[Span, ...]],
    multiple: int,
) -> PackedBatch:
    """Returns the batch, padded to a positive multiple of `multiple` tokens."""

    def joined(parts: Iterable[NDArray[np.integer]]) -> Tensor:
        return torch.from_numpy(np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32))

    def scored(columns: Iterable[NDArray[np.int64]]) -> Tensor:
        return joined(column[s.loss_mask] for column, s in zip(columns, samples, strict=True))

    places = [np.concatenate([np.arange(*span) for span in own]) for own in spans]
    supports = [sample.support for sample in samples if sample.support is not None]
    batch = PackedBatch(
        tokens=joined(rows),
        segments=segments,
        targets=scored(sample.response for sample in samples),
        sources=scored(p[len(s.prompt) - 1 :] for p, s in zip(places, samples, strict=True)),
        support=scored(supports) if supports else None,
        target_counts=tuple(sample.scored_tokens for sample in samples),
        spans=tuple(spans),
        computed_tokens=sum(segments.lengths) - sum(segments.padding or ()),
        replay=_replay(samples, places, sum(segments.lengths)),
    )
    length = max(len(batch.tokens), 1)
    return batch.extended(length + -length % multiple)


def _replay(
    samples: Sequence[Sample], places: Sequence[NDArray[np.integer]], length: int
) -> Replay | None:
    """Puts each sample's routes in its places. Samples share a place only if they agree on it."""
    replay = None
    for sample, own in zip(samples, places, strict=True):
        if (routes := sample.routes) is not None:
            if replay is None:
                empty = np.zeros((length, *routes.shape[1:]), routes.dtype)
                replay = Replay(empty, np.zeros(length, np.bool_))
            replay.routes[own], replay.has_route[own] = routes, True
    return replay

"""Samples, and the packed row that a trainer computes. The token shift is defined here alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from galley.platform.segments import Segments


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    prompt: tuple[int, ...]
    response: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    """Which response tokens are scored. Per-token results cover these tokens only."""
    support: NDArray[np.int64] | None = None
    """For each response token, how many tokens top-k and top-p left to choose from."""

    @property
    def scored_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def own_tokens(self) -> int:
        """A response's last token predicts nothing, so it is never an input."""
        return len(self.response) - 1


@dataclass(frozen=True)
class PackedBatch:
    tokens: Tensor
    segments: Segments
    targets: Tensor
    """The scored tokens, sample after sample."""
    sources: Tensor
    """For each target, the place in `tokens` whose output predicts it."""
    support: Tensor | None
    target_counts: tuple[int, ...]

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            tokens=self.tokens.to(device),
            segments=replace(self.segments, device=device),
            targets=self.targets.to(device),
            sources=self.sources.to(device),
            support=None if self.support is None else self.support.to(device),
        )


class _Row:
    """A row under construction."""

    def __init__(self) -> None:
        self.pieces: list[NDArray[np.int64]] = []
        self.parents: list[int | None] = []
        self.length = 0

    def add(self, tokens: Sequence[int] | NDArray[np.int64], parent: int | None = None) -> None:
        if len(tokens):
            self.pieces.append(np.asarray(tokens, dtype=np.int64))
            self.parents.append(parent)
            self.length += len(tokens)

    def finish(self, samples: Sequence[Sample], sources: list[NDArray[np.int64]]) -> PackedBatch:
        def scored(columns: Sequence[NDArray[np.int64]]) -> Tensor:
            kept = [column[s.loss_mask] for column, s in zip(columns, samples, strict=True)]
            return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *kept]))

        supports = [sample.support for sample in samples if sample.support is not None]
        return PackedBatch(
            tokens=torch.from_numpy(np.concatenate(self.pieces)),
            segments=Segments(tuple(map(len, self.pieces)), tuple(self.parents)),
            targets=scored([sample.response for sample in samples]),
            sources=scored(sources),
            support=scored(supports) if supports else None,
            target_counts=tuple(sample.scored_tokens for sample in samples),
        )


def pack(samples: Sequence[Sample]) -> PackedBatch:
    """Neighbours with the same prompt continue one copy of it."""
    row, sources = _Row(), []
    prompt: tuple[int, ...] | None = None
    for sample in samples:
        if sample.prompt != prompt:
            prompt, parent = sample.prompt, len(row.pieces)
            row.add(prompt)
            prompt_end = row.length - 1
        sources.append(np.append(prompt_end, row.length + np.arange(sample.own_tokens)))
        row.add(sample.response[:-1], parent)
    return row.finish(samples, sources)


def pad(samples: Sequence[Sample]) -> PackedBatch:
    """Each sample with its own copy of the prompt, right-padded to the longest."""
    row, sources = _Row(), []
    longest = max(len(sample.prompt) + sample.own_tokens for sample in samples)
    for sample in samples:
        sources.append(row.length + len(sample.prompt) - 1 + np.arange(len(sample.response)))
        tokens = np.append(sample.prompt, sample.response[:-1])
        row.add(np.pad(tokens, (0, longest - len(tokens))))
    return row.finish(samples, sources)

"""Packs samples into one row of tokens. This is the only place that shifts tokens to targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from galley.platform.kernels.segments import Segments


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """A prompt and one response to it, as token ids."""

    prompt: tuple[int, ...]
    response: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    """True at the response tokens that are scored. Per-token results cover these tokens only."""
    support: NDArray[np.int64] | None = None
    """The number of candidates that top-k and top-p left for each response token."""

    @property
    def scored_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def own_tokens(self) -> int:
        """Returns how many response tokens are inputs: all but the last, which predicts nothing."""
        return len(self.response) - 1


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch as one row of segments, in which responses may share their prompt."""

    tokens: Tensor
    segments: Segments
    targets: Tensor
    """The scored tokens, one sample after another."""
    sources: Tensor
    """The index in `tokens` whose output predicts each target."""
    support: Tensor | None
    target_counts: tuple[int, ...]
    real: Tensor
    """True at every token that is not padding."""
    sample_segments: Tensor
    """Each sample's prompt segment and response segment, as [samples, 2], or -1 for none."""

    def to(self, device: torch.device) -> Self:
        tensors = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, segments=replace(self.segments, device=device), **tensors)  # type: ignore[arg-type]

    def extended(self, length: int) -> Self:
        """Returns the batch padded to `length` tokens by one more segment."""
        if not (missing := length - len(self.tokens)):
            return self
        return replace(
            self,
            tokens=torch.cat([self.tokens, self.tokens.new_zeros(missing)]),
            real=torch.cat([self.real, self.real.new_zeros(missing)]),
            segments=Segments((*self.segments.lengths, missing), (*self.segments.parents, None)),
        )


class _BatchBuilder:
    def __init__(self) -> None:
        self.tokens: list[NDArray[np.int64]] = []
        self.real: list[NDArray[np.bool_]] = []
        self.parents: list[int | None] = []
        self.length = 0
        self.sources: list[NDArray[np.int64]] = []
        self.sample_segments: list[tuple[int, int]] = []

    def add(self, tokens: ArrayLike, parent: int | None = None, padding: int = 0) -> int:
        """Appends a segment and returns its index, or -1 if it would be empty."""
        real = np.asarray(tokens, dtype=np.int64)
        length = len(real) + padding
        if not length:
            return -1
        self.tokens.append(np.pad(real, (0, padding)) if padding else real)
        self.real.append(np.arange(length) < len(real))
        self.parents.append(parent)
        self.length += length
        return len(self.parents) - 1

    def finish(self, samples: Sequence[Sample], multiple: int) -> PackedBatch:
        """Returns the batch, padded to a positive multiple of `multiple` tokens."""
        self.add((), padding=-self.length % multiple if self.length else multiple)

        def scored(columns: Sequence[NDArray[np.int64]]) -> Tensor:
            kept = [column[s.loss_mask] for column, s in zip(columns, samples, strict=True)]
            return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *kept]))

        supports = [sample.support for sample in samples if sample.support is not None]
        return PackedBatch(
            tokens=torch.from_numpy(np.concatenate(self.tokens)),
            segments=Segments(tuple(map(len, self.tokens)), tuple(self.parents)),
            targets=scored([sample.response for sample in samples]),
            sources=scored(self.sources),
            support=scored(supports) if supports else None,
            target_counts=tuple(sample.scored_tokens for sample in samples),
            real=torch.from_numpy(np.concatenate(self.real)),
            sample_segments=torch.tensor(self.sample_segments, dtype=torch.int64).view(-1, 2),
        )


def pack(samples: Sequence[Sample], multiple: int = 1) -> PackedBatch:
    """Packs samples into one row. Consecutive samples with the same prompt share one copy of it."""
    row = _BatchBuilder()
    for prompt, group in groupby(samples, key=lambda sample: sample.prompt):
        parent = row.add(prompt)
        prompt_end = row.length - 1
        for sample in group:
            row.sources.append(np.append(prompt_end, row.length + np.arange(sample.own_tokens)))
            row.sample_segments.append((parent, row.add(sample.response[:-1], parent)))
    return row.finish(samples, multiple)


def pad(samples: Sequence[Sample], multiple: int = 1) -> PackedBatch:
    """Gives each sample its own copy of the prompt, and right-pads all to the longest."""
    row = _BatchBuilder()
    longest = max((len(sample.prompt) + sample.own_tokens for sample in samples), default=0)
    longest += -longest % multiple
    for sample in samples:
        row.sources.append(row.length + len(sample.prompt) - 1 + np.arange(len(sample.response)))
        tokens = np.append(sample.prompt, sample.response[:-1])
        row.sample_segments.append((row.add(tokens, padding=longest - len(tokens)), -1))
    batch = row.finish(samples, multiple)
    padding = tuple(longest - len(sample.prompt) - sample.own_tokens for sample in samples)
    return replace(batch, segments=replace(batch.segments, padding=padding or None))

"""Divides a step's samples into micro-batches under a token budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from galley.packing.batch import Sample


@dataclass
class Bin:
    samples: list[int]
    tokens: int


def packed_microbatches(samples: Sequence[Sample], budget: int) -> list[list[int]]:
    """Indices of samples. A group stays whole if it fits; else each part repeats the prompt."""
    bins: list[Bin] = []
    for part in sorted(_group_parts(samples, budget), key=lambda part: -part.tokens):
        home = next((bin for bin in bins if bin.tokens + part.tokens <= budget), None)
        if home is None:
            bins.append(part)
        else:
            home.samples += part.samples
            home.tokens += part.tokens
    return [bin.samples for bin in bins]


def _group_parts(samples: Sequence[Sample], budget: int) -> Iterator[Bin]:
    for prompt, members in groupby(range(len(samples)), key=lambda index: samples[index].prompt):
        part = Bin([], len(prompt))
        for index in members:
            tokens = samples[index].own_tokens
            if part.samples and tokens and part.tokens + tokens > budget:
                yield part
                part = Bin([], len(prompt))
            part.samples.append(index)
            part.tokens += tokens
        yield part


def padded_microbatches(samples: Sequence[Sample], budget: int) -> list[list[int]]:
    """Indices of samples, of similar length together. Padding counts against the budget."""
    lengths = [len(sample.prompt) + sample.own_tokens for sample in samples]
    batches: list[list[int]] = []
    for index in sorted(range(len(samples)), key=lambda index: -lengths[index]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches

"""Divides a step's samples among data-parallel ranks, and into micro-batches by token budget."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from galley.packing.batch import Sample


@dataclass
class Bin:
    samples: list[int]
    tokens: int


def plan_microbatches(
    samples: Sequence[Sample],
    budget: int,
    *,
    packing: bool,
    ranks: int = 1,
    count_multiple: int = 1,
    unit: int = 1,
) -> list[list[list[int]]]:
    """For each rank, the indices of each micro-batch's samples.

    Ranks get nearly equal tokens. Their collectives run in step, so all get equally many
    micro-batches, some of them empty. Each `unit` neighbours, which have one prompt, stay together.
    """
    units = [list(range(start, start + unit)) for start in range(0, len(samples), unit)]
    if packing:
        parts = list(_group_parts(samples, units, budget))
    else:
        rows = [len(sample.prompt) + sample.own_tokens for sample in samples]
        parts = [Bin(members, max(rows[index] for index in members)) for members in units]
    shares: list[list[Bin]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for part in sorted(parts, key=lambda part: -part.tokens):
        tokens, rank = loads[0]
        shares[rank].append(part)
        heapq.heapreplace(loads, (tokens + part.tokens, rank))
    plan = [(_first_fit if packing else _padded_rows)(share, budget) for share in shares]
    count = max(map(len, plan))
    count += -count % count_multiple
    return [share + [[] for _ in range(count - len(share))] for share in plan]


def _group_parts(samples: Sequence[Sample], units: list[list[int]], budget: int) -> Iterator[Bin]:
    """A group stays whole if it fits; else each part repeats the prompt."""
    for prompt, group in groupby(units, key=lambda members: samples[members[0]].prompt):
        part = Bin([], len(prompt))
        for members in group:
            tokens = sum(samples[index].own_tokens for index in members)
            if part.samples and tokens and part.tokens + tokens > budget:
                yield part
                part = Bin([], len(prompt))
            part.samples += members
            part.tokens += tokens
        yield part


def _first_fit(longest_first: list[Bin], budget: int) -> list[list[int]]:
    bins: list[Bin] = []
    for part in longest_first:
        home = next((bin for bin in bins if bin.tokens + part.tokens <= budget), None)
        if home is None:
            bins.append(part)
        else:
            home.samples += part.samples
            home.tokens += part.tokens
    return [bin.samples for bin in bins]


def _padded_rows(longest_first: list[Bin], budget: int) -> list[list[int]]:
    """Padding counts against the budget; a bin's `tokens` is its longest row."""
    bins: list[Bin] = []
    for part in longest_first:
        if bins and (len(bins[-1].samples) + len(part.samples)) * bins[-1].tokens <= budget:
            bins[-1].samples += part.samples
        else:
            bins.append(part)
    return [bin.samples for bin in bins]

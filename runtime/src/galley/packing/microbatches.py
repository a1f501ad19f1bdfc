"""Divides a step's samples among data-parallel ranks, and into even micro-batches."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from galley.packing.batch import Sample


@dataclass(frozen=True)
class Part:
    """Lists the indices of samples that must share a micro-batch, and counts their tokens."""

    samples: list[int]
    tokens: int


Bin = list[Part]


def plan_microbatches(
    samples: Sequence[Sample],
    budget: int,
    *,
    packing: bool,
    ranks: int = 1,
    min_count: int = 1,
    count_multiple: int = 1,
    unit: int = 1,
) -> list[list[list[int]]]:
    """Returns, for each rank, the indices of each micro-batch's samples.

    Ranks get nearly equal numbers of tokens. Their collectives must match, so all get the same
    number of micro-batches, even if some are empty. That number is at least `min_count` if there
    are enough samples. Each run of `unit` samples has one prompt and stays together.
    """
    units = [list(range(start, start + unit)) for start in range(0, len(samples), unit)]
    if packing:
        parts = _group_parts(samples, units, budget, ranks)
    else:
        rows = [len(sample.prompt) + sample.own_tokens for sample in samples]
        parts = [Part(members, max(rows[index] for index in members)) for members in units]
    shares = _spread(parts, ranks)
    plan = [(_first_fit if packing else _fill_padded)(share, budget) for share in shares]
    count = max(*map(len, plan), min(min_count, max(map(len, shares))))
    count += -count % count_multiple

    def balanced(share: Bin, fitted: list[Bin]) -> list[Bin]:
        """Balances a rank's micro-batches, since a pipeline runs at the pace of the largest."""
        bins = _spread(share, count)
        size = _tokens if packing else _padded_tokens
        plans = [fitted + [[]] * (count - len(fitted))]
        if all(len(bin) < 2 or size(bin) <= budget for bin in bins):
            plans.insert(0, bins)
        # Balancing may add more padding than it saves in pipeline bubbles.
        return min(plans, key=lambda p: sum(map(size, p)) + (min_count - 1) * max(map(size, p)))

    return [list(map(_samples, balanced(*pair))) for pair in zip(shares, plan, strict=True)]


def _group_parts(
    samples: Sequence[Sample], units: list[list[int]], budget: int, ranks: int
) -> list[Part]:
    """Splits each group that exceeds the budget or a rank's share. Each part repeats the prompt."""
    groups = [
        (len(prompt), [Part(unit, sum(samples[i].own_tokens for i in unit)) for unit in members])
        for prompt, members in groupby(units, key=lambda unit: samples[unit[0]].prompt)
    ]
    total = sum(prompt + _tokens(responses) for prompt, responses in groups)
    parts = []
    for prompt, responses in groups:
        count = max(ranks * (prompt + _tokens(responses)) // total, 1)
        count = max(count, len(_first_fit(responses, budget - prompt)))
        bins = _spread(responses, count)
        if not all(_fits(bin, budget - prompt) for bin in bins):
            bins = _first_fit(responses, budget - prompt)
        parts += [Part(sorted(_samples(bin)), prompt + _tokens(bin)) for bin in bins if bin]
    return parts


def _spread(parts: Iterable[Part], count: int) -> list[Bin]:
    """Puts each part, longest first, into the emptiest of `count` bins."""
    bins: list[Bin] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for part in _longest_first(parts):
        tokens, number = loads[0]
        bins[number].append(part)
        heapq.heapreplace(loads, (tokens + part.tokens, number))
    return bins


def _first_fit(parts: Iterable[Part], budget: int) -> list[Bin]:
    bins: list[Bin] = []
    spaces: list[int] = []
    for part in _longest_first(parts):
        index = next((n for n, left in enumerate(spaces) if part.tokens <= max(left, 0)), len(bins))
        if index == len(bins):
            bins.append([])
            spaces.append(budget)
        bins[index].append(part)
        spaces[index] -= part.tokens
    return bins


def _fill_padded(parts: Iterable[Part], budget: int) -> list[Bin]:
    bins: list[Bin] = []
    for part in _longest_first(parts):
        if bins and _padded_tokens([*bins[-1], part]) <= budget:
            bins[-1].append(part)
        else:
            bins.append([part])
    return bins


def _longest_first(parts: Iterable[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: -part.tokens)


def _fits(bin: Bin, budget: int) -> bool:
    """Returns True if the bin is within the budget, or no larger than its first part."""
    return not bin or _tokens(bin) <= max(budget, bin[0].tokens)


def _tokens(bin: Bin) -> int:
    return sum(part.tokens for part in bin)


def _padded_tokens(bin: Bin) -> int:
    return len(bin) * len(bin[0].samples) * bin[0].tokens if bin else 0


def _samples(bin: Bin) -> list[int]:
    return [index for part in bin for index in part.samples]

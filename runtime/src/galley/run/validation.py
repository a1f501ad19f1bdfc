"""Puts the results of a validation's sets together, for each set and over all of them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean

from galley.data.encoding import Prompt
from galley.run.estimates import reported_ks, sampled_metrics
from galley.run.step_log import LoggedGroup, Metrics, StepResult

PREFIX = "val/"
COUNTS = ("val/reward_errors", "val/reward_timeouts")
SetName = str | None
"""The name of a validation set. Validation data without names is one set, whose name is None."""


def rows_by_set(rows: Iterable[Prompt]) -> dict[SetName, list[Prompt]]:
    sets = defaultdict(list)
    for row in rows:
        sets[row.set_name].append(row)
    return dict(sets)


def combine_sets(results: Mapping[SetName, StepResult], sizes: Mapping[SetName, int]) -> StepResult:
    """Returns each named set's metrics under its name, and those that all sets have as a whole.

    In the whole, each prompt counts once, whatever its set and its number of samples.
    """
    groups = [group for result in results.values() for group in result.groups]
    metrics: Metrics = {}
    for key in next(iter(results.values())).metrics:
        if all(key in result.metrics for result in results.values()):
            metrics[key] = _over_sets(key, [(r.metrics[key], sizes[n]) for n, r in results.items()])
    metrics |= _estimates(groups, {key for result in results.values() for key in result.returned})
    for name, result in results.items():
        if name is not None:
            own = result.metrics | _estimates(result.groups, result.returned)
            metrics |= {f"{PREFIX}{name}/{k.removeprefix(PREFIX)}": v for k, v in own.items()}
    return StepResult(metrics, groups)


def _over_sets(key: str, values_and_sizes: Sequence[tuple[float, int]]) -> float:
    known = [(value, size) for value, size in values_and_sizes if not math.isnan(value)]
    if len(known) < 2:
        return known[0][0] if known else math.nan
    values, sizes = zip(*known, strict=True)
    return float(sum(values)) if key in COUNTS else fmean(values, sizes)


def _estimates(groups: Sequence[LoggedGroup], returned: Collection[str]) -> Metrics:
    """Returns avg@k and pass@k with their intervals, but for those that the algorithm returned."""
    # An algorithm's own validation may sample a prompt twice, and it is still one prompt.
    verdicts = defaultdict(list)
    for logged in (logged for group in groups for logged in group):
        prompt = logged.episode.prompt
        verdicts[prompt.set_name, prompt.source, prompt.index].append(logged.episode.reward.correct)
    found = sampled_metrics(list(verdicts.values()), reported_ks(map(len, groups)))
    named = {PREFIX + name: value for name, value in found.items()}
    return {k: v for k, v in named.items() if not {k, k.partition("_")[0]} & {*returned}}

"""Compares two results of `galley eval` prompt by prompt. It needs no torch."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from galley.errors import InputError
from galley.journal import read_journal, with_nulls
from galley.ops.evaluation import SAMPLES_FILE, Evaluation, read_evaluation
from galley.recipe.identity import FREE_KEYS
from galley.recipe.overlays import leaves
from galley.recipe.paths import map_paths
from galley.recipe.validation import SAMPLING_KEYS
from galley.run.estimates import Estimate, mean_difference, pass_at_k, rate_difference, reported_ks

# Beside the model and its sampling, these keys decide what is asked and how it is judged.
TASK_KEYS = re.compile(
    r"reward\.|agent\.|rollout\.stop|data\.(system_prompt|chat_template|validation\.[^.]+\.reward)"
)


@dataclass(frozen=True)
class Answers:
    """Holds the verdict and the reward of each answer that one result has for a prompt."""

    set: str | None
    row: int
    prompt: Any
    answer: Any
    verdicts: list[bool | None] = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)

    @property
    def accuracy(self) -> float:
        return pass_at_k(self.verdicts, 1)

    @property
    def reward(self) -> float:
        return fmean([reward for reward in self.rewards if reward is not None] or [math.nan])


Pair = tuple[Answers, Answers]


@dataclass(frozen=True)
class Difference:
    """One metric of both results, over the prompts that both have a value for."""

    first: float
    second: float
    change: Estimate


@dataclass(frozen=True)
class SetComparison:
    name: str | None
    pairs: list[Pair]
    metrics: dict[str, Difference]

    def count(self, sign: int) -> int:
        """Counts the prompts whose accuracy rose, for 1, or fell, for -1."""
        return sum(sign * (second.accuracy - first.accuracy) > 0 for first, second in self.pairs)


@dataclass(frozen=True)
class Comparison:
    first: Evaluation
    second: Evaluation
    sets: list[SetComparison]
    warnings: list[str]


def compare(first_folder: Path, second_folder: Path) -> Comparison:
    """Pairs the prompts that have the same set, row, text and reference in both results."""
    folders = first_folder, second_folder
    first, second = map(read_evaluation, folders)
    before, after = map(_read_answers, folders)
    if not (shared := [(before[key], after[key]) for key in before if key in after]):
        raise InputError(
            f"{first_folder} and {second_folder} have no prompt in common. Evaluate both on the "
            "same data.validation, with the same names for its sets."
        )
    names = dict.fromkeys(answers.set for answers, _ in shared)
    sets = [_compare_set(name, [pair for pair in shared if pair[0].set == name]) for name in names]
    warnings = [
        f"{len(prompts) - len(shared)} prompts are only in {folder}, so they are left out."
        for folder, prompts in zip(folders, (before, after), strict=True)
        if len(prompts) > len(shared)
    ]
    return Comparison(first, second, sets, warnings + _other_settings(first, second))


def _read_answers(folder: Path) -> dict[tuple[str, int], Answers]:
    if not (lines := read_journal(file := folder / SAMPLES_FILE)):
        raise InputError(
            f"{folder} has no answers to compare. A recipe that samples nothing writes none, "
            "unless it is evaluated with algorithm.name=grpo."
        )
    groups: dict[int, Answers] = {}
    try:
        for line in map(with_nulls, lines):
            found = Answers(line["set"], line["row"], line["prompt"], line["answer"])
            answers = groups.setdefault(line["group"], found)
            answers.verdicts.append(line["correct"])
            answers.rewards.append(line["reward"])
    except KeyError as error:
        raise InputError(f"{file} has a line without {error}.") from None
    # A source's path may differ between two machines, so it is no part of a prompt's identity.
    prompts, seen = {}, Counter[str]()
    for each in groups.values():
        seen[key := json.dumps([each.set, each.row, each.prompt, each.answer])] += 1
        prompts[key, seen[key]] = each
    return prompts


def _compare_set(name: str | None, pairs: list[Pair]) -> SetComparison:
    ks = reported_ks(len(answers.verdicts) for pair in pairs for answers in pair)
    values: Mapping[str, Callable[[Answers], float]] = {
        "accuracy": lambda answers: answers.accuracy,
        **{f"pass@{k}": partial(_pass_at, k) for k in ks},
        "reward": lambda answers: answers.reward,
    }
    metrics = {}
    for metric, value in values.items():
        both = [(value(first), value(second)) for first, second in pairs]
        if known := [(a, b) for a, b in both if not math.isnan(b - a)]:
            estimate = mean_difference if metric == "reward" else rate_difference
            firsts, seconds = zip(*known, strict=True)
            change = estimate([b - a for a, b in known])
            metrics[metric] = Difference(fmean(firsts), fmean(seconds), change)
    return SetComparison(name, pairs, metrics)


def _pass_at(k: int, answers: Answers) -> float:
    return pass_at_k(answers.verdicts, k)


def _other_settings(first: Evaluation, second: Evaluation) -> list[str]:
    before, after = _settings(first, second), _settings(second, first)
    return [
        f"The results differ in {key}: {before.get(key)!r:.80} against {after.get(key)!r:.80}."
        for key in dict.fromkeys([*before, *after])
        if before.get(key) != after.get(key)
    ]


def _settings(evaluation: Evaluation, other: Evaluation) -> dict[str, Any]:
    """Returns what could move the result on the sets that both have, other than the model."""
    # A file counts by its name, since the two may have been evaluated on different machines.
    tree = map_paths(evaluation.recipe, lambda _, path: Path(path).name)
    keys = {k: v for k, v in leaves(tree) if TASK_KEYS.match(k) and not k.startswith(FREE_KEYS)}
    for each in evaluation.sets:
        if any(each.name == theirs.name for theirs in other.sets):
            of_set = f" of {each.name}" if each.name else ""
            keys |= {key + of_set: getattr(each, key) for key in SAMPLING_KEYS}
    return keys


def changed_prompts(pairs: Sequence[Pair]) -> list[Pair]:
    """Returns the pairs whose accuracy changed, from the largest loss to the largest gain."""
    changed = [pair for pair in pairs if abs(pair[1].accuracy - pair[0].accuracy) > 0]
    return sorted(changed, key=lambda pair: pair[1].accuracy - pair[0].accuracy)

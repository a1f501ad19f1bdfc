"""Collects the metrics of one step from the calls that its algorithm makes to the session."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Real
from statistics import fmean
from typing import Any, Literal, NamedTuple

from galley.errors import InputError
from galley.packing.batch import Sample
from galley.rewards.metrics import reward_metrics
from galley.rollout.episode import Episode, Rollout
from galley.run.resources import POLICY
from galley.trainer.batch_result import BatchResult

Metrics = dict[str, float]
Split = Literal["train", "val"]


class LoggedEpisode(NamedTuple):
    episode: Episode
    reward: float
    """The reward that it counted for, which is NaN if it was left out."""
    advantage: float
    """The mean over its tokens, or NaN if the algorithm logged none."""


LoggedGroup = list[LoggedEpisode]


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    groups: list[LoggedGroup]
    returned: frozenset[str] = frozenset()
    """The names of the metrics that the algorithm gave itself."""


@dataclass
class StepLog:
    """What has happened so far in one training step, or in the validation after it."""

    split: Split
    number: int
    is_in_run: bool = False
    """False for the calls that a program makes outside `Session.run`, which are not logged."""
    rollouts: list[Rollout] = field(default_factory=list)
    training_metrics: Metrics = field(default_factory=dict)
    """The metrics that only a training step reports."""
    pending: dict[str, Metrics] = field(default_factory=dict)
    """For each model with a gradient, the sums of its loss's terms since its last update."""
    advantages: dict[Sample, float] = field(default_factory=dict)
    """The mean advantage of each sample's tokens."""
    _updates: dict[str, list[Metrics]] = field(default_factory=lambda: defaultdict(list))
    _trained: set[Sample] = field(default_factory=set)
    _trained_tokens: int = 0
    _computed_tokens: int = 0
    _summed_staleness: int = 0
    _max_staleness: int = 0

    def add_rollout(
        self, rollout: Rollout, version: int, seconds: float, sync_seconds: float
    ) -> None:
        """Takes a rollout that was handed over under this policy version."""
        self.rollouts.append(rollout)
        for sample in rollout.samples:
            ages = version - sample.policy_versions[sample.loss_mask]
            self._summed_staleness += int(ages.sum())
            self._max_staleness = max(self._max_staleness, int(ages.max(initial=0)))
        added = {
            "time/rollout": seconds,
            "time/sync": sync_seconds,
            "train/sampled_tokens": sum(episode.scored_tokens for episode in rollout.episodes),
            "train/tokens": _count_tokens(rollout.samples),
        }
        _add(self.training_metrics, added)
        self.add_wait(seconds - sync_seconds)
        tokens = max(self.training_metrics["train/sampled_tokens"], 1)
        self.training_metrics["train/staleness"] = self._summed_staleness / tokens
        self.training_metrics["train/max_staleness"] = self._max_staleness

    def add_wait(self, seconds: float) -> None:
        """Counts a time for which the trainers waited for the sampler."""
        _add(self.training_metrics, {"time/trainer_idle": seconds})

    def add_loss(self, model: str, samples: Sequence[Sample], result: BatchResult) -> None:
        _add(self.pending.setdefault(model, {}), result.sums)
        if model != POLICY:
            return
        self._trained_tokens += _count_tokens(samples)
        if not self._trained.issuperset(samples):  # a further epoch is another pass
            self._trained.update(samples)
            self._computed_tokens += result.computed_tokens

    def add_update(self, model: str, grad_norm: float, lr: float) -> None:
        if model == POLICY:
            self.training_metrics["train/lr"] = lr
        terms = self.pending.pop(model, {})
        self._updates[model].append({"loss": 0.0, **terms, "grad_norm": grad_norm})

    def result(
        self,
        returned: Mapping[str, Any] | None,
        lowest_reward: float,
        *,
        reward_is_optional: bool = False,
    ) -> StepResult:
        """Puts together the step's metrics, with those that the algorithm `returned`."""
        metrics: Metrics = {}
        groups: list[LoggedGroup] = []
        if self.rollouts:
            episodes = [episode for rollout in self.rollouts for episode in rollout.episodes]
            whole = replace(self.rollouts[-1], episodes=episodes, group_size=1)
            found = _rollout_metrics(whole)
            if reward_is_optional and found["left_out"] == 1:
                found = {
                    k: v for k, v in found.items() if k not in ("reward", "accuracy", "left_out")
                }
            metrics = {f"{self.split}/{k}": v for k, v in found.items()}
            logged = map(self._logged, episodes, whole.rewards.flatten().tolist())
            sizes = (each.group_size for each in self.rollouts for _ in each.rewards)
            groups = [list(islice(logged, size)) for size in sizes]
        for model, updates in self._updates.items():
            prefix = "train" if model == POLICY else model
            for name in dict.fromkeys(name for update in updates for name in update):
                metrics[f"{prefix}/{name}"] = fmean(update.get(name, 0.0) for update in updates)
        if self.split == "train":
            metrics |= {"train/tokens": self._trained_tokens} | self.training_metrics
            metrics["train/computed_tokens"] = self._computed_tokens
            metrics |= _group_metrics(groups)
            if math.isfinite(lowest_reward):  # a resumed run reads it back
                metrics["train/lowest_reward"] = lowest_reward
        own = _as_metrics(returned, self.split)
        return StepResult(metrics | own, groups, frozenset(own))

    def _logged(self, episode: Episode, reward: float) -> LoggedEpisode:
        known = [sample for sample in episode.samples if sample in self.advantages]
        if not any(tokens := [sample.scored_tokens for sample in known]):
            return LoggedEpisode(episode, reward, math.nan)
        return LoggedEpisode(
            episode, reward, fmean(map(self.advantages.__getitem__, known), tokens)
        )


def _add(totals: Metrics, more: Metrics) -> None:
    totals |= {name: totals.get(name, 0) + value for name, value in more.items()}


def _count_tokens(samples: Sequence[Sample]) -> int:
    """Counts each sample with its prompt, as other trainers do."""
    return sum(len(sample.prompt) + len(sample.response) for sample in samples)


def _rollout_metrics(rollout: Rollout) -> Metrics:
    episodes = rollout.episodes
    counts = ("turns", "tool_calls", "tool_errors") if episodes[0].agent else ()
    return {
        "reward": rollout.rewards.nanmean().item(),
        "response_tokens": rollout.lengths.double().mean().item(),
        "truncated": fmean(episode.is_truncated for episode in episodes),
        **{name: fmean(getattr(episode, name) for episode in episodes) for name in counts},
        **reward_metrics([episode.reward for episode in episodes]),
    }


def _group_metrics(groups: Sequence[LoggedGroup]) -> Metrics:
    """Counts the responses, and the groups without signal, whether or not they were trained."""
    metrics: Metrics = {"train/responses": sum(map(len, groups))} if groups else {}
    scored = ([each for each in group if not math.isnan(each.reward)] for group in groups)
    if compared := [group for group in scored if len(group) > 1]:
        flat = [group for group in compared if len({each.reward for each in group}) == 1]
        solved = sum(all(each.episode.reward.correct for each in group) for group in flat)
        metrics["train/flat_groups"] = len(flat) / len(compared)
        metrics["train/solved_groups"] = solved / len(compared)
    return metrics


def _as_metrics(returned: Mapping[str, Any] | None, split: Split) -> Metrics:
    """Checks an algorithm's own metrics, and puts a name that has no section under the split."""
    if not isinstance(returned, Mapping | None):
        raise InputError(f"A step returns a dict of metrics or None, not {returned!r:.80}.")
    metrics: dict[str, Any] = {}
    for name, value in (returned or {}).items():
        number = value.item() if getattr(value, "shape", None) == () else value
        if not (isinstance(name, str) and isinstance(number, Real)):
            raise InputError(f"A metric is a name and one number, not {name!r}: {value!r:.80}.")
        metrics[name if "/" in name else f"{split}/{name}"] = number
    return metrics

"""Samples the policy and scores its answers, for training and for validation."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Self

import torch
from torch import Tensor

from galley.algorithms.base import Answer, Job, Metrics, Report, token_count
from galley.data.encoding import Prompt
from galley.rewards.loading import TrainerState
from galley.rewards.metrics import reward_metrics
from galley.rewards.results import RewardResult
from galley.rewards.scorer import Completion
from galley.sampler.base import Request, Sampler, SamplingParams, Trajectory
from galley.sampler.builtin.sampler import BuiltinSampler
from galley.sampler.vllm.sampler import VllmSampler
from galley.seeds import derive_seed
from galley.trainer.backend import PARTS
from galley.trainer.trainer import Trainer


@dataclass(frozen=True)
class Episode:
    trajectory: Trajectory
    question: str
    response: str
    reward: RewardResult


@dataclass(frozen=True)
class Rollout:
    """Groups of equal size, one after another."""

    episodes: list[Episode]
    group_size: int
    unfinished_reward: float = math.nan
    lowest_reward: float = math.inf
    """The lowest reward of the run so far. It is logged, and a resumed run reads it back."""
    seconds: float = 0.0
    sync_seconds: float = 0.0

    @cached_property
    def trajectories(self) -> list[Trajectory]:
        return [episode.trajectory for episode in self.episodes]

    @property
    def rewards(self) -> Tensor:
        """[groups, samples], with NaN for an answer that is left out."""
        totals = [episode.reward.total for episode in self.episodes]
        rewards = torch.tensor(totals, dtype=torch.float64).view(-1, self.group_size)
        return rewards.masked_fill(self.unfinished, self.unfinished_reward)

    @property
    def unfinished(self) -> Tensor:
        flags = [episode.reward.is_unfinished for episode in self.episodes]
        return torch.tensor(flags).view(-1, self.group_size)

    @property
    def lengths(self) -> Tensor:
        return torch.tensor([len(t.response) for t in self.trajectories]).view(-1, self.group_size)

    def of_groups(self, groups: Sequence[int]) -> Self:
        size = self.group_size
        return replace(self, episodes=[e for g in groups for e in self.episodes[g * size :][:size]])

    def report(self, more: Metrics, split: str = "train") -> Report:
        metrics = {
            "reward": self.rewards.nanmean().item(),
            "response_tokens": self.lengths.double().mean().item(),
            "truncated": fmean(t.stop_reason == "length" for t in self.trajectories),
            **reward_metrics([episode.reward for episode in self.episodes]),
        }
        named = {f"{split}/{name}": value for name, value in metrics.items()} | more
        if split == "train":
            named |= {"time/rollout": self.seconds, "time/sync": self.sync_seconds}
            named["train/sampled_tokens"] = int(self.lengths.sum())
            named |= token_count(self.trajectories)
            if math.isfinite(self.lowest_reward):
                named["train/lowest_reward"] = self.lowest_reward
        answers = [
            Answer(e.question, e.response, reward, e.trajectory.stop_reason, e.reward.extra)
            for e, reward in zip(self.episodes, self.rewards.flatten().tolist(), strict=True)
        ]
        return Report(named, answers)


def _lowest_reward(episodes: Sequence[Episode]) -> float:
    totals = (episode.reward.total for episode in episodes)
    return min((total for total in totals if not math.isnan(total)), default=math.inf)


def _start_sampler(job: Job, policy: Trainer) -> Sampler:
    settings = job.recipe.rollout
    has_own_weights = settings.engine == "vllm" or job.workers.distributed
    if has_own_weights and settings.placement == "colocated":
        for trainer in job.trainers.values():
            trainer.offload(*PARTS)
    if settings.engine == "vllm":
        return VllmSampler(job.workers, policy, job.recipe, job.adaptation.quirks)
    return BuiltinSampler(job.workers, policy, settings.cache_gib)


class Rollouts:
    def __init__(self, job: Job, policy: Trainer) -> None:
        self._job, self._policy, self._settings = job, policy, job.recipe.rollout
        self._sampler = _start_sampler(job, policy)
        self._sampling = SamplingParams(
            self._settings.max_new_tokens,
            job.tokenizer.stop_ids,
            self._settings.temperature,
            self._settings.top_k,
            self._settings.top_p,
        )

    def collect(
        self,
        step: int,
        most_rounds: int = 1,
        enough: Callable[[Rollout], bool] = lambda rollout: True,
    ) -> Rollout:
        started, size = time.perf_counter(), self._settings.samples_per_prompt
        episodes: list[Episode] = []
        with self._sampler_awake(step - 1):
            for _ in range(most_rounds):
                prompts = self._job.stream.take(self._settings.prompts_per_step)
                episodes += self._sample(prompts, size, self._sampling, step - 1)
                if enough(rollout := self._as_rollout(episodes, size)):
                    break
        # Validation never lowers this, since how often it runs must not change what is learnt.
        scorer = self._job.scorer
        scorer.lowest_reward = min(scorer.lowest_reward, _lowest_reward(episodes))
        seconds = time.perf_counter() - started
        return replace(
            rollout,
            lowest_reward=scorer.lowest_reward,
            seconds=seconds,
            sync_seconds=self._sync_seconds,
        )

    def validate(self, step: int) -> Report:
        greedy = replace(self._sampling, temperature=0.0, top_k=None, top_p=1.0)
        with self._sampler_awake(step):
            episodes = self._sample(self._job.validation, 1, greedy, step)
        return self._as_rollout(episodes, 1).report({}, "val")

    def _as_rollout(self, episodes: list[Episode], group_size: int) -> Rollout:
        unfinished_reward = self._job.scorer.unfinished_reward(_lowest_reward(episodes))
        return Rollout(episodes, group_size, unfinished_reward)

    def _sample(
        self, prompts: Sequence[Prompt], samples: int, sampling: SamplingParams, steps_done: int
    ) -> list[Episode]:
        job = self._job
        seed = derive_seed(job.recipe.run.seed, "rollout", job.stream.position)
        requests = [Request(p.tokens, samples, derive_seed(seed, i)) for i, p in enumerate(prompts)]
        finished: list[tuple[Trajectory, str]] = []

        def completions() -> Iterator[Completion]:
            for t in self._sampler.generate(requests, sampling):
                stopped, tokens = t.stop_reason == "stop", t.response.tolist()
                finished.append(
                    (t, text := job.tokenizer.decode(tokens[: -1 if stopped else None]))
                )
                yield Completion(prompts[t.request], text, stopped, tokens, (t.request, t.index))

        state = TrainerState(steps_done, job.recipe.run.steps, job.stream.epochs)
        rewards = job.scorer.score(completions(), job.tokenizer.renderer, samples, state)
        episodes = [
            Episode(t, prompts[t.request].question, text, reward)
            for (t, text), reward in zip(finished, rewards, strict=True)
        ]
        return sorted(episodes, key=lambda e: (e.trajectory.request, e.trajectory.index))

    @contextmanager
    def _sampler_awake(self, version: int) -> Iterator[None]:
        """Takes the devices in the order that needs least memory. Trainers return on demand."""
        sampler, policy = self._sampler, self._policy
        if sampler.takes_turns:
            for trainer in self._job.trainers.values():
                trainer.offload(*(p for p in PARTS if trainer is not policy or p != "weights"))
        policy.onload("weights")
        sampler.wake_weights()
        started = time.perf_counter()
        sampler.load_weights(version)
        self._sync_seconds = time.perf_counter() - started
        if sampler.takes_turns:
            policy.offload("weights")
        sampler.wake_cache()
        yield
        sampler.sleep()

"""Samples the policy and scores its answers, for training and for validation."""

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
from galley.rewards.worker import Score
from galley.rollout.builtin.sampler import BuiltinSampler
from galley.rollout.sampler import Request, Sampler, Sampling, Trajectory
from galley.rollout.vllm.sampler import VllmSampler
from galley.seeds import derive_seed
from galley.trainer.backend import PARTS
from galley.trainer.driver import Trainer


@dataclass(frozen=True)
class Episode:
    trajectory: Trajectory
    answer: Answer
    score: Score


@dataclass(frozen=True)
class Rollout:
    """Groups of equal size, one after another."""

    episodes: list[Episode]
    group_size: int
    seconds: float = 0.0
    sync_seconds: float = 0.0

    @cached_property
    def trajectories(self) -> list[Trajectory]:
        return [episode.trajectory for episode in self.episodes]

    @property
    def rewards(self) -> Tensor:
        """[groups, samples]."""
        totals = [episode.score.total for episode in self.episodes]
        return torch.tensor(totals, dtype=torch.float64).view(-1, self.group_size)

    @property
    def lengths(self) -> Tensor:
        return torch.tensor([len(t.response) for t in self.trajectories]).view(-1, self.group_size)

    def of_groups(self, groups: Sequence[int]) -> Self:
        size = self.group_size
        return replace(self, episodes=[e for g in groups for e in self.episodes[g * size :][:size]])

    def report(self, more: Metrics, split: str = "train") -> Report:
        scores = [episode.score for episode in self.episodes]
        metrics = {
            "reward": self.rewards.mean().item(),
            "accuracy": fmean(score.correct for score in scores),
            "response_tokens": self.lengths.double().mean().item(),
            "truncated": fmean(t.stop_reason == "length" for t in self.trajectories),
            "reward_errors": sum(bool(score.failure) and not score.timed_out for score in scores),
            "reward_timeouts": sum(score.timed_out for score in scores),
        }
        for part in dict.fromkeys(name for score in scores for name in score.parts):
            metrics[f"reward/{part}"] = fmean(score.parts.get(part, 0.0) for score in scores)
        named = {f"{split}/{name}": value for name, value in metrics.items()} | more
        if split == "train":
            named |= {"time/rollout": self.seconds, "time/sync": self.sync_seconds}
            named["train/sampled_tokens"] = int(self.lengths.sum())
            named |= token_count(self.trajectories)
        return Report(named, [episode.answer for episode in self.episodes])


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
        self._sampling = Sampling(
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
                episodes += self._sample(prompts, size, self._sampling)
                if enough(Rollout(episodes, size)):
                    break
        return Rollout(episodes, size, time.perf_counter() - started, self._sync_seconds)

    def validate(self, step: int) -> Report:
        greedy = replace(self._sampling, temperature=0.0, top_k=None, top_p=1.0)
        with self._sampler_awake(step):
            episodes = self._sample(self._job.validation, 1, greedy)
        return Rollout(episodes, 1).report({}, "val")

    def _sample(self, prompts: Sequence[Prompt], samples: int, sampling: Sampling) -> list[Episode]:
        job = self._job
        seed = derive_seed(job.recipe.run.seed, "rollout", job.stream.position)
        requests = [Request(p.tokens, samples, derive_seed(seed, i)) for i, p in enumerate(prompts)]
        finished: list[tuple[Trajectory, str]] = []

        def answers() -> Iterator[tuple[Prompt, str, bool]]:
            for trajectory in self._sampler.generate(requests, sampling):
                stopped = trajectory.stop_reason == "stop"
                tokens = trajectory.response[:-1] if stopped else trajectory.response
                finished.append((trajectory, text := job.tokenizer.decode(tokens.tolist())))
                yield prompts[trajectory.request], text, stopped

        scores = job.scorer.score(answers())
        episodes = [
            Episode(t, Answer(prompts[t.request].question, text, score.total, t.stop_reason), score)
            for (t, text), score in zip(finished, scores, strict=True)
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

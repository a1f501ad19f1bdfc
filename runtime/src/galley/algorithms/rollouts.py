"""Samples the policy and scores its answers, for training and for validation."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from galley.algorithms.base import Answer, Job, Metrics, Report
from galley.data.prompts import Prompt
from galley.rollout.builtin.sampler import BuiltinSampler
from galley.rollout.sampler import Request, Sampler, Sampling, Trajectory
from galley.seeds import derive_seed
from galley.trainer.backend import PARTS
from galley.trainer.driver import Trainer


@dataclass(frozen=True)
class Rollout:
    """Groups of equal size, one after another."""

    trajectories: list[Trajectory]
    answers: list[Answer]
    group_size: int
    seconds: float

    @property
    def rewards(self) -> Tensor:
        """[groups, samples]."""
        rewards = torch.tensor([answer.reward for answer in self.answers], dtype=torch.float64)
        return rewards.view(-1, self.group_size)

    def metrics(self, prefix: str) -> Metrics:
        return {
            f"{prefix}/reward": self.rewards.mean().item(),
            f"{prefix}/response_tokens": fmean(len(t.response) for t in self.trajectories),
            f"{prefix}/truncated": fmean(t.stop_reason == "length" for t in self.trajectories),
        }

    def report(self, update: Metrics) -> Report:
        timing = {
            "time/rollout": self.seconds,
            "train/sampled_tokens": sum(len(t.response) for t in self.trajectories),
        }
        return Report(self.metrics("train") | update | timing, self.answers)


class Rollouts:
    def __init__(self, job: Job, policy: Trainer) -> None:
        self._job, self._policy, self._settings = job, policy, job.recipe.rollout
        self._sampler: Sampler = BuiltinSampler(job.workers, policy, self._settings.cache_gib)
        self._sampling = Sampling(
            self._settings.max_new_tokens,
            job.tokenizer.stop_ids,
            self._settings.temperature,
            self._settings.top_k,
            self._settings.top_p,
        )

    def collect(self, step: int) -> Rollout:
        prompts = self._job.stream.take(self._settings.prompts_per_step)
        return self._sample(prompts, self._settings.samples_per_prompt, self._sampling, step - 1)

    def validate(self, step: int) -> Report:
        greedy = replace(self._sampling, temperature=0.0, top_k=None, top_p=1.0)
        rollout = self._sample(self._job.validation, 1, greedy, step)
        accuracy = fmean(answer.reward >= 1 for answer in rollout.answers)
        return Report({"val/accuracy": accuracy} | rollout.metrics("val"), rollout.answers)

    def _sample(
        self, prompts: Sequence[Prompt], samples: int, sampling: Sampling, version: int
    ) -> Rollout:
        started, job = time.perf_counter(), self._job
        seed = derive_seed(job.recipe.run.seed, "rollout", job.stream.position)
        requests = [Request(p.tokens, samples, derive_seed(seed, i)) for i, p in enumerate(prompts)]
        with self._sampler_awake(version):
            generated = self._sampler.generate(requests, sampling)
            trajectories = sorted(generated, key=lambda t: (t.request, t.index))
        answers = [self._answer(prompts[t.request], t) for t in trajectories]
        return Rollout(trajectories, answers, samples, time.perf_counter() - started)

    @contextmanager
    def _sampler_awake(self, version: int) -> Iterator[None]:
        """Takes the devices in the order that needs least memory. Trainers return on demand."""
        sampler, policy = self._sampler, self._policy
        if not sampler.shares_weights:
            for trainer in self._job.trainers.values():
                trainer.offload(*(p for p in PARTS if trainer is not policy or p != "weights"))
        policy.onload("weights")
        sampler.wake()
        sampler.load_weights(version)
        if not sampler.shares_weights:
            policy.offload("weights")
        yield
        sampler.sleep()

    def _answer(self, prompt: Prompt, trajectory: Trajectory) -> Answer:
        stopped = trajectory.stop_reason == "stop"
        tokens = trajectory.response[:-1] if stopped else trajectory.response
        text = self._job.tokenizer.decode(tokens.tolist())
        reward = self._job.scorer.score(prompt, text, stopped)
        return Answer(prompt.question, text, reward, trajectory.stop_reason)

"""Supervised fine-tuning on the assistant's turns."""

import torch

from galley.algorithms.base import POLICY, Job, Report, samples_of, token_count
from galley.algorithms.losses import LikelihoodLoss
from galley.recipe import algorithms


class Sft:
    def __init__(self, job: Job, settings: algorithms.Sft) -> None:
        self._job, self._settings = job, settings
        self._policy = job.start_trainer(POLICY)

    def step(self, step: int, lr: float) -> Report:
        samples = samples_of(self._job.stream.take(self._settings.rows_per_step))
        tokens = sum(sample.scored_tokens for sample in samples)
        outcome = self._policy.accumulate(samples, LikelihoodLoss([None] * len(samples), tokens))
        metrics = {"train/loss": outcome.sums["loss"], "train/grad_norm": self._policy.step(lr)}
        return Report(metrics | outcome.observations | token_count(samples))

    def validate(self, step: int) -> Report:
        log_probs = self._policy.score(samples_of(self._job.validation)).outputs
        return Report({"val/loss": -torch.cat(log_probs).mean().item()})

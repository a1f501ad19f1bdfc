"""Checks the weight syncs of an asynchronous run, whose stale samples differ from the trainer."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from galley.cluster.pool import WorkerPool
from galley.packing.batch import Sample
from galley.rollout.mismatch import log_prob_gaps, mismatch_metrics
from galley.sampler.base import Sampler, SamplingParams, Trajectory
from galley.seeds import derive_seed
from galley.trainer.trainer import Trainer

PROBE_SAMPLES, PROBE_TOKENS = 8, 16


class Probe:
    """Draws short answers on each replica after a sync, for the trainer to score before it steps.

    They are measured together with those tokens of the step's rollout that are just as fresh.
    """

    def __init__(
        self,
        sampler: Sampler,
        pool: WorkerPool,
        policy: Trainer,
        params: SamplingParams,
        prompt: Sequence[int],
        *,
        keeps_stale_context: bool,
    ) -> None:
        """With `keeps_stale_context`, a resumed sample has older weights' cache or routes."""
        self._sampler, self._pool, self._policy, self.prompt = sampler, pool, policy, prompt
        self._params = replace(params, max_new_tokens=min(params.max_new_tokens, PROBE_TOKENS))
        self._keeps_stale_context = keeps_stale_context
        self._answers: list[Future[Trajectory]] = []
        self._gaps: list[Tensor] = []

    @property
    def is_open(self) -> bool:
        """True from `start` until `check`."""
        return bool(self._answers)

    def start(self, version: int) -> None:
        seeds = [derive_seed("probe", version, n) for n in range(PROBE_SAMPLES)]
        self._answers = self._sampler.sample_everywhere(self.prompt, self._params, seeds)

    def wait(self) -> list[Trajectory]:
        answers, self._answers = self._answers, []  # an error is raised only once
        finished = [self._pool.wait(answer) for answer in answers]
        self._answers = answers
        return finished

    def add_fresh_tokens(
        self, samples: Sequence[Sample], log_probs: Sequence[Tensor], version: int
    ) -> None:
        """Takes the trainer's log-probabilities under `version`, for the tokens that it drew."""
        self._gaps = []
        for sample, row in zip(samples, log_probs, strict=True):
            if isinstance(sample, Trajectory):
                is_fresh = np.equal(sample.policy_versions[sample.loss_mask], version)
                if is_fresh.all() or (is_fresh.any() and not self._keeps_stale_context):
                    self._gaps.append(log_prob_gaps([sample], [row])[is_fresh])

    def check(self) -> dict[str, float]:
        """Returns the mismatch metrics, or none if nothing was drawn since the last call."""
        gaps, self._gaps = self._gaps, []
        if answers := self.wait():
            gaps.append(log_prob_gaps(answers, self._policy.score(answers).outputs))
        self._answers = []
        return mismatch_metrics(torch.cat(gaps), self._policy.dtype) if gaps else {}

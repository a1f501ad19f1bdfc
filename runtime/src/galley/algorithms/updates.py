"""The policy's updates on one rollout, for any way of finding its advantages."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from galley.algorithms.base import POLICY, Job, Metrics
from galley.algorithms.losses import PolicyLoss, PolicyTarget, UpdateSize
from galley.algorithms.mismatch import sampler_mismatch
from galley.algorithms.rollouts import Rollout
from galley.data.prompts import permutation
from galley.recipe.algorithms import PolicyGradient
from galley.seeds import derive_seed
from galley.trainer.batch_result import BatchResult


def mean_of_updates(prefix: str, updates: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for update in updates for name in update)
    return {
        f"{prefix}/{name}": fmean(update.get(name, 0.0) for update in updates) for name in names
    }


class PolicyUpdater:
    def __init__(self, job: Job, settings: PolicyGradient) -> None:
        self._settings, self._recipe = settings, job.recipe
        self.policy = job.start_trainer(POLICY)
        needs_reference = settings.kl_coef and job.learns
        self.reference = job.start_trainer("reference", frozen=True) if needs_reference else None

    def counted(self, rollout: Rollout) -> list[int]:
        """Returns the samples that are in the loss and its normalisers at all."""
        masks, has_reward = self._settings.mask_overlong, rollout.rewards.flatten().isfinite()
        return [
            index
            for index, trajectory in enumerate(rollout.trajectories)
            if has_reward[index] and (not masks or trajectory.stop_reason == "stop")
        ]

    def minibatches(self, rollout: Rollout, step: int) -> list[list[int]]:
        """The samples of each update. Groups stay whole, so that they go on sharing a prompt."""
        groups, size = rollout.rewards.shape
        seed = derive_seed(self._recipe.run.seed, "minibatches", step)
        parts = min(self._settings.minibatches, groups)
        return [
            [group * size + index for group in sorted(part.tolist()) for index in range(size)]
            for epoch in range(self._settings.epochs)
            for part in np.array_split(permutation(groups, seed, epoch), parts)
        ]

    def update(
        self,
        rollout: Rollout,
        advantages: Mapping[int, Tensor],
        minibatches: Sequence[list[int]],
        lr: float,
        before: BatchResult | None = None,
    ) -> Metrics:
        """`advantages` has the counted samples; `before` may have the policy's scores of all."""
        settings, policy, samples = self._settings, self.policy, rollout.trajectories
        # A sample without advantage adds nothing to the gradient, unless the loss has other terms.
        keeps_all = (
            settings.kl_loss_coef or settings.entropy_coef or policy.spec.router_aux_loss_coef
        )
        kept = [index for index, row in advantages.items() if keeps_all or row.any()]
        measured = kept if kept and before is None else list(range(len(samples)))
        # One update on the sampled policy is its own "old" policy, and needs no pass for it.
        if before is None and not (settings.on_policy and kept and minibatches):
            before = policy.score([samples[index] for index in measured])
        old = dict(zip(measured, before.outputs, strict=True)) if before else {}
        reference: dict[int, Tensor] = {}
        if self.reference and settings.kl_loss_coef:
            scored = self.reference.score([samples[index] for index in kept])
            reference = dict(zip(kept, scored.outputs, strict=True))
        targets = {
            i: PolicyTarget(
                advantages[i],
                old.get(i),
                reference.get(i),
                torch.from_numpy(samples[i].log_probs[samples[i].loss_mask]),
            )
            for i in kept
        }

        updates = []
        for part in minibatches:
            lengths = [samples[index].scored_tokens for index in part if index in advantages]
            size = UpdateSize(sum(lengths), len(lengths), self._recipe.longest_response)
            trained = [index for index in part if index in targets]
            loss = PolicyLoss([targets[index] for index in trained], settings, size)
            outcome = policy.accumulate([samples[index] for index in trained], loss)
            before = before or outcome
            updates.append({"loss": 0.0, **outcome.sums, "grad_norm": policy.step(lr)})

        assert before is not None
        trained_groups = len({index // rollout.group_size for index in kept})
        return {
            **mean_of_updates("train", updates),
            **sampler_mismatch([samples[i] for i in measured], before.outputs, policy.dtype),
            **before.observations,
            "train/skipped_groups": 1 - trained_groups / len(rollout.rewards),
        }

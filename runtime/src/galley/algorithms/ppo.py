"""PPO: each token is compared with what a critic expected of the state before it."""

import torch

from galley.algorithms.advantages import clipped, gae, rank_last, shape_rewards, whiten
from galley.algorithms.base import Job, Metrics, Report
from galley.algorithms.losses import ValueLoss, ValueTarget, k3
from galley.algorithms.rollouts import Rollout, Rollouts
from galley.algorithms.updates import PolicyUpdater, mean_of_updates
from galley.recipe import algorithms


class Ppo:
    def __init__(self, job: Job, settings: algorithms.Ppo) -> None:
        self._settings, self._recipe = settings, job.recipe
        self._updater = PolicyUpdater(job, settings)
        if job.learns:
            self._critic = job.start_critic()
        self._rollouts = Rollouts(job, self._updater.policy)

    def step(self, step: int, lr: float) -> Report:
        rollout = self._rollouts.collect(step)
        return rollout.report(self.update(rollout, step, lr))

    def validate(self, step: int) -> Report:
        return self._rollouts.validate(step)

    def update(self, rollout: Rollout, step: int, lr: float) -> Metrics:
        settings, updater, samples = self._settings, self._updater, rollout.trajectories
        values = self._critic.score(samples).outputs
        metrics, before = {"critic/value": torch.cat(values).mean().item()}, None
        rewards = [torch.zeros_like(row) for row in values]
        if updater.reference and settings.kl_in == "reward":
            before = updater.policy.score(samples)
            reference = updater.reference.score(samples).outputs
            gaps = [theirs - ours for theirs, ours in zip(reference, before.outputs, strict=True)]
            rewards = [settings.kl_coef * gap for gap in gaps]
            metrics["train/kl"] = k3(torch.cat(gaps)).mean().item()
        scores = shape_rewards(
            rollout.rewards, rollout.lengths, settings, self._recipe.longest_response
        )
        # A short unfinished answer must not gain by paying less of the KL penalty either.
        penalties = torch.stack([row.sum() for row in rewards]).to(scores).view_as(scores)
        lowered = rank_last(scores + penalties, rollout.unfinished) - penalties
        scores = torch.where(rollout.unfinished, lowered, scores)
        for row, score in zip(rewards, scores.flatten(), strict=True):
            row[-1] += score

        estimates = gae(rewards, values, settings.gamma, settings.gae_lambda)
        counted, minibatches = updater.counted(rollout), updater.minibatches(rollout, step)
        targets = {i: ValueTarget(estimates[i] + values[i], values[i]) for i in counted}
        updates = []
        for part in ([index for index in part if index in targets] for part in minibatches):
            tokens = sum(samples[index].scored_tokens for index in part)
            loss = ValueLoss([targets[index] for index in part], settings.value_clip, tokens)
            sums = self._critic.accumulate([samples[index] for index in part], loss).sums
            norm = self._critic.step(lr * settings.critic_lr / self._recipe.optimizer.lr)
            updates.append({"loss": 0.0, **sums, "grad_norm": norm})

        rows = [estimates[index] for index in counted]
        rows = whiten(rows) if settings.whiten_advantages and rows else rows
        advantages = {
            i: clipped(row, settings.advantage_clip) for i, row in zip(counted, rows, strict=True)
        }
        policy_parts = minibatches if step > settings.critic_warmup_steps else []
        metrics |= updater.update(rollout, advantages, policy_parts, lr, before)
        return metrics | mean_of_updates("critic", updates)

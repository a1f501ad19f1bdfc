"""GRPO: each answer is compared with the other answers to its prompt."""

from galley.algorithms.advantages import group_advantages, rank_last, shape_rewards, varies
from galley.algorithms.base import Job, Metrics, Report
from galley.algorithms.rollouts import Rollout, Rollouts
from galley.algorithms.updates import PolicyUpdater
from galley.recipe import algorithms


class Grpo:
    def __init__(self, job: Job, settings: algorithms.Grpo) -> None:
        self._settings, self._recipe = settings, job.recipe
        self._updater = PolicyUpdater(job, settings)
        self._rollouts = Rollouts(job, self._updater.policy)

    def step(self, step: int, lr: float) -> Report:
        dynamic = self._settings.dynamic_sampling
        if dynamic is None:
            rollout = self._rollouts.collect(step)
            return rollout.report(self.update(rollout, step, lr))

        wanted = self._recipe.rollout.prompts_per_step
        sampled = self._rollouts.collect(
            step, dynamic.max_rounds, enough=lambda so_far: len(_useful(so_far, dynamic)) >= wanted
        )
        if groups := _useful(sampled, dynamic)[:wanted]:
            metrics = self.update(sampled.of_groups(groups), step, lr)
        else:
            metrics = self._updater.update(sampled, {}, [[]], lr)
        counts = {"train/sampled_groups": len(sampled.rewards), "train/kept_groups": len(groups)}
        return sampled.report(metrics | counts)

    def validate(self, step: int) -> Report:
        return self._rollouts.validate(step)

    def update(self, rollout: Rollout, step: int, lr: float) -> Metrics:
        settings, updater = self._settings, self._updater
        rewards = shape_rewards(
            rollout.rewards, rollout.lengths, settings, self._recipe.longest_response
        )
        by_sample = group_advantages(rank_last(rewards, rollout.unfinished), settings).flatten()
        advantages = {
            index: by_sample[index].repeat(rollout.trajectories[index].scored_tokens)
            for index in updater.counted(rollout)
        }
        return updater.update(rollout, advantages, updater.minibatches(rollout, step), lr)


def _useful(rollout: Rollout, settings: algorithms.DynamicSampling) -> list[int]:
    """The groups that are neither too easy nor too hard to learn from."""
    rewards = rollout.rewards
    useful = varies(rewards)
    if settings.min_reward is not None:
        useful &= rewards.nanmean(1) >= settings.min_reward
    if settings.max_reward is not None:
        useful &= rewards.nanmean(1) <= settings.max_reward
    return useful.nonzero()[:, 0].tolist()

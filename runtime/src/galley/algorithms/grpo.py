"""GRPO, which compares each answer with the other answers to its prompt."""

from typing import cast

from torch import Tensor

from galley.algorithms.advantages import group_advantages, rank_last, shape_rewards, varies
from galley.algorithms.updates import counted_episodes, minibatches, update_policy
from galley.recipe.algorithms import DynamicSampling, GroupRelative, Grpo
from galley.rollout.episode import Rollout
from galley.session import Session


def train_step(session: Session) -> dict[str, float]:
    rollout = session.sample()
    dynamic = cast(Grpo, session.recipe.algorithm).dynamic_sampling
    if dynamic is None:
        return update(session, rollout)

    wanted = session.recipe.rollout.prompts_per_step
    while missing := max(wanted - len(_useful_groups(rollout, dynamic)), 0):
        if not (allowed := dynamic.max_rounds * wanted - len(rollout.rewards)):
            break
        # A synchronous sampler is slow on a small batch, so it gets a whole one.
        count = missing if session.recipe.rollout.max_staleness else wanted
        rollout += session.sample(min(count, allowed))
    if groups := _useful_groups(rollout, dynamic)[:wanted]:
        metrics = update(session, rollout.select(groups))
    else:
        metrics = update_policy(session, rollout, advantages={}, minibatches=[[]])
    counts = {"train/sampled_groups": len(rollout.rewards), "train/kept_groups": len(groups)}
    return metrics | counts


def update(session: Session, rollout: Rollout) -> dict[str, float]:
    """Gives all the tokens of an episode its advantage in the group, and updates the policy."""
    settings = cast(Grpo, session.recipe.algorithm)
    by_episode = episode_advantages(session, rollout)
    advantages = {
        index: by_episode[number].repeat(rollout.samples[index].scored_tokens)
        for number in counted_episodes(rollout, settings)
        for index in rollout.samples_of[number]
    }
    return update_policy(session, rollout, advantages, minibatches(session, rollout))


def episode_advantages(session: Session, rollout: Rollout) -> Tensor:
    """Returns each episode's advantage over its group, which is 0 if it has no reward."""
    recipe, settings = session.recipe, cast(GroupRelative, session.recipe.algorithm)
    rewards = shape_rewards(rollout.rewards, rollout.lengths, settings, recipe.longest_response)
    return group_advantages(rank_last(rewards, rollout.unfinished), settings).flatten()


def _useful_groups(rollout: Rollout, settings: DynamicSampling) -> list[int]:
    """Returns the groups that are neither too easy nor too hard to learn from."""
    rewards = rollout.rewards
    useful = varies(rewards)
    if settings.min_reward is not None:
        useful &= rewards.nanmean(1) >= settings.min_reward
    if settings.max_reward is not None:
        useful &= rewards.nanmean(1) <= settings.max_reward
    return useful.nonzero()[:, 0].tolist()

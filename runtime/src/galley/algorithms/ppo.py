"""PPO, which compares each token with what a critic expected of the state before it."""

import logging
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from galley.algorithms.advantages import clipped, gae, rank_last, shape_rewards, whiten
from galley.algorithms.losses import ValueLoss, ValueTarget
from galley.algorithms.updates import counted_episodes, minibatches, update_policy
from galley.recipe.algorithms import Ppo
from galley.rollout.episode import Rollout
from galley.session import Session
from galley.trainer.loss import k3

logger = logging.getLogger(__name__)


def train_step(session: Session) -> dict[str, float]:
    warmup = cast(Ppo, session.recipe.algorithm).critic_warmup_steps
    if session.step_number == 1 and warmup >= session.recipe.run.steps:
        logger.warning("All of run.steps warm the critic up, so the policy will not change.")
    return update(session, session.sample())


def update(session: Session, rollout: Rollout) -> dict[str, float]:
    """Estimates each token's advantage with GAE, and updates the critic and then the policy."""
    settings, samples = cast(Ppo, session.recipe.algorithm), rollout.samples
    if not samples:  # the agent failed in every episode
        return update_policy(session, rollout, advantages={}, minibatches=[[]])
    values = session.score(samples, "critic")
    metrics, log_probs = {"critic/value": torch.cat(values).mean().item()}, None
    rewards = [torch.zeros_like(row) for row in values]
    if settings.kl_coef and settings.kl_in == "reward":
        log_probs, reference = session.score(samples), session.score(samples, "reference")
        gaps = [theirs - ours for theirs, ours in zip(reference, log_probs, strict=True)]
        rewards = [settings.kl_coef * gap for gap in gaps]
        metrics["train/kl"] = k3(torch.cat(gaps)).mean().item()
    by_episode = _by_episode(rewards, rollout)
    _add_final_rewards(by_episode, rollout, settings, session.recipe.longest_response)

    joined = gae(by_episode, _by_episode(values, rollout), settings.gamma, settings.gae_lambda)
    estimates = torch.cat(joined).split([len(row) for row in values])
    counted = [i for n in counted_episodes(rollout, settings) for i in rollout.samples_of[n]]
    parts = minibatches(session, rollout)
    targets = {i: ValueTarget(estimates[i] + values[i], values[i]) for i in counted}
    _update_critic(session, rollout, targets, parts)

    rows = [estimates[index] for index in counted]
    rows = whiten(rows) if settings.whiten_advantages and rows else rows
    advantages = {
        i: clipped(row, settings.advantage_clip) for i, row in zip(counted, rows, strict=True)
    }
    policy_parts = parts if session.step_number > settings.critic_warmup_steps else []
    return metrics | update_policy(session, rollout, advantages, policy_parts, log_probs)


def _by_episode(rows: Sequence[Tensor], rollout: Rollout) -> list[Tensor]:
    """Joins the rows of each episode's sequences, so that a reward reaches back through all."""
    lengths = [episode.scored_tokens for episode in rollout.episodes]
    return list(torch.cat(list(rows)).split(lengths))


def _add_final_rewards(
    per_token: Sequence[Tensor], rollout: Rollout, settings: Ppo, longest_response: int
) -> None:
    """Adds each episode's reward to the reward of its last token."""
    finals = shape_rewards(rollout.rewards, rollout.lengths, settings, longest_response)
    # A short unfinished answer must not gain by paying less of the KL penalty either.
    penalties = torch.stack([row.sum() for row in per_token]).to(finals).view_as(finals)
    lowered = rank_last(finals + penalties, rollout.unfinished) - penalties
    finals = torch.where(rollout.unfinished, lowered, finals)
    for row, final in zip(per_token, finals.flatten(), strict=True):
        row[-1:] += final


def _update_critic(
    session: Session,
    rollout: Rollout,
    targets: Mapping[int, ValueTarget],
    parts: Sequence[list[int]],
) -> None:
    settings = cast(Ppo, session.recipe.algorithm)
    for part in ([index for index in part if index in targets] for part in parts):
        samples = [rollout.samples[index] for index in part]
        tokens = sum(sample.scored_tokens for sample in samples)
        loss = ValueLoss([targets[index] for index in part], settings.value_clip, tokens)
        session.accumulate(samples, loss, model="critic")
        session.step("critic", lr=session.lr * settings.critic_lr / session.recipe.optimizer.lr)

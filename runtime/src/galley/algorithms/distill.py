"""On-policy distillation, in which the policy samples and a teacher scores each of its tokens."""

from typing import cast

import torch

from galley.algorithms.advantages import clipped
from galley.algorithms.grpo import episode_advantages
from galley.algorithms.updates import minibatches, update_policy
from galley.recipe.algorithms import Distill
from galley.session import Session


def train_step(session: Session) -> dict[str, float]:
    """Gives each token an advantage of minus its sampled reverse KL, beside any reward's."""
    settings, rollout = cast(Distill, session.recipe.algorithm), session.sample()
    if not (samples := rollout.samples):  # the agent failed in every episode
        return update_policy(session, rollout, advantages={}, minibatches=[[]])
    # The trainer scores the policy again: the sampler's numbers may be stale, and less exact.
    policy = session.score(samples, whole_vocabulary=True)
    teacher = session.score(samples, "teacher")
    divergences = [ours - theirs for ours, theirs in zip(policy, teacher, strict=True)]
    of_reward = episode_advantages(session, rollout) if settings.reward_coef else None
    advantages = {}
    for index, number in enumerate(rollout.episode_of):
        if not (settings.mask_overlong and rollout.episodes[number].is_truncated):
            row = -settings.teacher_coef * divergences[index]
            if of_reward is not None:
                row = row + settings.reward_coef * of_reward[number]
            advantages[index] = clipped(row, settings.advantage_clip)
    # The loss's ratios are between distributions that top-k and top-p have cut.
    old = None if session.recipe.rollout.has_cutoff else policy
    metrics = update_policy(session, rollout, advantages, minibatches(session, rollout), old)
    return metrics | {"train/teacher_kl": torch.cat(divergences).mean().item()}


def validate(session: Session) -> dict[str, float] | None:
    """Scores the policy's answers. Their loss is how unlikely the teacher finds their tokens."""
    if samples := session.sample_validation().samples:
        return {"val/loss": -torch.cat(session.score(samples, "teacher")).mean().item()}
    return None

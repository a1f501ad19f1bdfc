"""The policy's updates on one rollout, for any algorithm that has worked out advantages."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from galley.algorithms.losses import PolicyLoss, PolicyTarget, UpdateSize
from galley.data.prompts import permutation
from galley.recipe.algorithms import PolicyGradient
from galley.rollout.episode import Rollout
from galley.seeds import derive_seed
from galley.session import Session


def counted_episodes(rollout: Rollout, settings: PolicyGradient) -> list[int]:
    """Returns the episodes that are in the loss and its normalisers at all."""
    has_reward = rollout.rewards.flatten().isfinite().tolist()
    return [
        number
        for number, episode in enumerate(rollout.episodes)
        if has_reward[number] and not (settings.mask_overlong and episode.is_truncated)
    ]


def minibatches(session: Session, rollout: Rollout) -> list[list[int]]:
    """Returns the samples of each update. Groups stay whole, so that they still share a prompt."""
    settings, (groups, size) = cast(PolicyGradient, session.recipe.algorithm), rollout.rewards.shape
    seed = derive_seed(session.recipe.run.seed, "minibatches", session.step_number)
    parts = min(settings.minibatches, groups)
    by_group = [
        list(chain(*rollout.samples_of[group * size : (group + 1) * size]))
        for group in range(groups)
    ]
    return [
        [index for group in sorted(part.tolist()) for index in by_group[group]]
        for epoch in range(settings.epochs)
        for part in np.array_split(permutation(groups, seed, epoch), parts)
    ]


def update_policy(
    session: Session,
    rollout: Rollout,
    advantages: Mapping[int, Tensor],
    minibatches: Sequence[list[int]],
    log_probs: Sequence[Tensor] | None = None,
) -> dict[str, float]:
    """Makes one optimizer update for each minibatch.

    `advantages` has an entry for each counted sample. `log_probs` are the policy's for all the
    samples, if the caller has already scored them.
    """
    recipe, samples, episode_of = session.recipe, rollout.samples, rollout.episode_of
    settings = cast(PolicyGradient, recipe.algorithm)
    session.log_advantages([samples[index] for index in advantages], advantages.values())
    # A sample without advantage adds nothing to the gradient, unless the loss has other terms.
    keeps_all = settings.kl_loss_coef or settings.entropy_coef or recipe.model.router_aux_loss_coef
    kept = [index for index, row in advantages.items() if keeps_all or row.any()]

    def score(indices: Sequence[int], model: str) -> dict[int, Tensor]:
        return dict(zip(indices, session.score([samples[i] for i in indices], model), strict=True))

    if log_probs is not None:
        old = dict(enumerate(log_probs))
    elif not kept:  # there is nothing to train on, but the step still logs entropy and mismatch
        old = score(range(len(samples)), "policy")
    elif len(minibatches) == 1 or not settings.needs_old_policy:
        old = {}  # the loss's own pass gives all that it needs
    else:
        old = score(kept, "policy")
    reference = score(kept, "reference") if settings.kl_loss_coef else {}
    episode_tokens = [episode.scored_tokens for episode in rollout.episodes]
    targets = {
        i: PolicyTarget(
            advantages[i],
            old.get(i),
            reference.get(i),
            torch.from_numpy(samples[i].log_probs[samples[i].loss_mask]),
            samples[i].scored_tokens / episode_tokens[episode_of[i]],
        )
        for i in kept
    }

    is_on_policy = session.is_on_policy(samples)
    for part in minibatches:
        counted = {episode_of[index] for index in part if index in advantages}
        lengths = [episode_tokens[number] for number in counted]
        size = UpdateSize(sum(lengths), len(lengths), recipe.longest_response)
        trained = [index for index in part if index in targets]
        loss = PolicyLoss([targets[index] for index in trained], settings, size, is_on_policy)
        session.accumulate([samples[index] for index in trained], loss)
        session.step()
    trained_groups = len({episode_of[index] // rollout.group_size for index in kept})
    return {"train/skipped_groups": 1 - trained_groups / len(rollout.rewards)}

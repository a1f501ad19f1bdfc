"""Pure functions that turn rewards into advantages, for each answer or for each token."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from galley.recipe.algorithms import GroupRelative, PolicyGradient

STD_EPSILON = 1e-6


def shape_rewards(
    rewards: Tensor, lengths: Tensor, settings: PolicyGradient, budget: int
) -> Tensor:
    """Applies the penalty for overlong answers, and then the clip on rewards."""
    if settings.overlong_tokens:
        # A program's overlapping requests can go beyond the budget.
        excess = (lengths.clamp(max=budget) - (budget - settings.overlong_tokens)).clamp(min=0)
        rewards = (
            rewards - settings.overlong_penalty * excess.to(rewards) / settings.overlong_tokens
        )
    return clipped(rewards, settings.reward_clip)


def rank_last(rewards: Tensor, unfinished: Tensor) -> Tensor:
    """Gives unfinished answers the lowest of the rewards.

    Otherwise one that stops early would gain on scored answers by escaping a penalty on length.
    """
    is_known = ~rewards.isnan()
    return torch.where(unfinished & is_known, rewards.where(is_known, torch.inf).min(), rewards)


def clipped(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)


def group_advantages(rewards: Tensor, settings: GroupRelative) -> Tensor:
    """Returns an advantage for each of [groups, samples] rewards. A NaN is left out, and gets 0."""
    size, batch = _count(rewards), rewards.view(1, -1)
    match settings.baseline:
        case "group_mean":
            advantages = _centred(rewards)
        case "leave_one_out":
            advantages = _centred(rewards) * size / (size - 1).clamp(min=1)
        case "batch_mean":
            advantages = _centred(batch).view_as(rewards)
        case "none":
            advantages = rewards.nan_to_num(0.0)
    if settings.normalize != "none":
        # A whole group's spread: that of the others alone is zero beside a single outlier.
        spread = _spread(rewards if settings.normalize == "group" else batch)
        advantages = advantages / torch.where(spread > 0, spread + STD_EPSILON, 1.0)
    return clipped(advantages, settings.advantage_clip)


def varies(rows: Tensor) -> Tensor:
    """Returns for each row whether it holds two different numbers, NaN aside."""
    return rows.nan_to_num(-torch.inf).amax(1) > rows.nan_to_num(torch.inf).amin(1)


def _count(rows: Tensor) -> Tensor:
    return (~rows.isnan()).sum(1, keepdim=True)


def _centred(rows: Tensor) -> Tensor:
    """Subtracts each row's mean. Equal values give exactly zero, whatever the rounding."""
    has_signal = varies(rows)[:, None] & ~rows.isnan()
    return torch.where(has_signal, rows - rows.nanmean(1, keepdim=True), 0)


def _spread(rows: Tensor) -> Tensor:
    return (_centred(rows).square().sum(1, keepdim=True) / (_count(rows) - 1).clamp(min=1)).sqrt()


def gae(
    rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, decay: float
) -> list[Tensor]:
    """Returns generalised advantage estimates. A row holds scored tokens only, so masked ones
    are stepped over.
    """
    reward, value = (pad_sequence(list(rows)).double() for rows in (rewards, values))
    following = torch.cat([value[1:], torch.zeros_like(value[:1])])
    advantages = reward + gamma * following - value
    for token in reversed(range(len(advantages) - 1)):
        advantages[token] += gamma * decay * advantages[token + 1]
    return [column[: len(row)] for column, row in zip(advantages.T, values, strict=True)]


def whiten(advantages: Sequence[Tensor]) -> list[Tensor]:
    flat = torch.cat(list(advantages))[None]
    whitened = _centred(flat) / (_spread(flat) + STD_EPSILON)
    whitened[flat.isnan()] = torch.nan  # a critic that has diverged must still show
    return list(whitened[0].split([len(row) for row in advantages]))

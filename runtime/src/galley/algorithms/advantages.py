"""How much better each answer was than expected."""

import torch
from torch import Tensor

STD_EPSILON = 1e-6


def group_advantages(rewards: Tensor, *, leave_one_out: bool, normalize: bool) -> Tensor:
    """Of [groups, samples] rewards. A group of equal rewards gets exactly zero."""
    size = rewards.shape[1]
    advantages = rewards - rewards.mean(1, keepdim=True)
    if leave_one_out:
        advantages = advantages * size / (size - 1)
    if normalize:
        # The whole group's spread: that of the others alone is zero beside a single outlier.
        advantages = advantages / (rewards.std(1, keepdim=True) + STD_EPSILON)
    return torch.where((rewards == rewards[:, :1]).all(1, keepdim=True), 0, advantages)

"""Weights that correct the loss for the policy that sampled. docs/async.md has their formulas."""

import math

import torch
from torch import Tensor

from galley.recipe.algorithms import PolicyGradient

DEFAULT_CAPS = {"tis": 2.0, "icepop": 5.0, "cispo": 5.0, "dppo": math.inf}
DPPO_THRESHOLDS = {"total_variation": 0.2, "kl": 0.05}
# Keeps the KL finite for a token whose probability rounds to 1.
SMALLEST_REMAINDER = 1e-8


def chosen_correction(settings: PolicyGradient, *, is_on_policy: bool) -> str:
    if settings.correction != "auto":
        return settings.correction
    return "none" if is_on_policy and not settings.importance_cap else "tis"


def importance_weights(
    correction: str, settings: PolicyGradient, ratio: Tensor, sampled: Tensor, advantages: Tensor
) -> Tensor:
    """Returns each token's weight, from the ratio of the trainer's probability to the sampler's.

    `sampled` holds the sampler's log-probabilities.
    """
    cap = settings.importance_cap or DEFAULT_CAPS[correction]
    if correction == "icepop":
        return ratio * ((settings.importance_floor <= ratio) & (ratio <= cap))
    if correction == "dppo":
        return ratio.clamp(max=cap) * ~_has_moved_too_far(settings, ratio, sampled, advantages)
    return ratio.clamp(max=cap)


def _has_moved_too_far(
    settings: PolicyGradient, ratio: Tensor, sampled: Tensor, advantages: Tensor
) -> Tensor:
    """Flags the tokens that have left DPPO's trust region on the side that they are pushed to."""
    before = sampled.exp()
    now = before * ratio
    if settings.dppo_divergence == "kl":
        rest_before, rest_now = ((1 - p).clamp(min=SMALLEST_REMAINDER) for p in (before, now))
        divergence = rest_before * torch.log(rest_before / rest_now) - before * ratio.log()
    else:
        divergence = (now - before).abs()
    threshold = settings.dppo_threshold or DPPO_THRESHOLDS[settings.dppo_divergence]
    return (divergence > threshold) & (advantages * (now - before) > 0)

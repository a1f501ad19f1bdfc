"""The clipped policy-gradient loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from galley.recipe.schema import Grpo
from galley.trainer.loss import Scores

# Keeps exp() finite; far outside any ratio that a healthy run sees.
LARGEST_LOG_RATIO = 20.0


def k3(log_ratio: Tensor) -> Tensor:
    """Estimates KL(p || q) from log q - log p at samples of p; never negative."""
    return log_ratio.expm1() - log_ratio


@dataclass(frozen=True)
class PolicyTarget:
    """One sample's inputs to the loss, with a value for each scored token."""

    advantages: Tensor
    old_log_probs: Tensor | None = None
    """None on policy, where they are the present log-probabilities."""
    reference_log_probs: Tensor | None = None


@dataclass(frozen=True)
class PolicyLoss:
    settings: Grpo
    targets: list[PolicyTarget]
    tokens: int
    """Scored tokens in the whole update, those of skipped groups included."""

    def select(self, samples: Sequence[int]) -> Self:
        return replace(self, targets=[self.targets[index] for index in samples])

    def __call__(self, scores: Scores) -> dict[str, Tensor]:
        log_probs, clip = scores.outputs, self.settings.clip

        def joined(columns: list[Tensor | None]) -> Tensor:
            present = [column for column in columns if column is not None]
            return torch.cat(present).to(log_probs) if present else log_probs.detach()

        def log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
            return (numerator - denominator).clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)

        advantages = joined([target.advantages for target in self.targets])
        ratio = log_ratio(
            log_probs, joined([target.old_log_probs for target in self.targets])
        ).exp()
        plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
        terms = {"loss": torch.maximum(plain, clipped), "clip_fraction": (clipped > plain).float()}
        if self.settings.kl_coef:
            reference = joined([target.reference_log_probs for target in self.targets])
            terms["kl"] = k3(log_ratio(reference, log_probs))
            terms["loss"] = terms["loss"] + self.settings.kl_coef * terms["kl"]
        return {name: term.sum() / self.tokens for name, term in terms.items()}

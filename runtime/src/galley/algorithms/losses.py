"""The losses of the built-in algorithms. docs/algorithms.md has their formulas."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from galley.algorithms.corrections import chosen_correction, importance_weights
from galley.recipe.algorithms import Dpo, PolicyGradient
from galley.trainer.loss import Loss, TokenOutputs, k3, like_outputs

# Keeps exp() finite; far outside any ratio that a healthy run sees.
LARGEST_LOG_RATIO = 20.0


def _joined(columns: Iterable[Tensor | None], batch: TokenOutputs) -> Tensor:
    """Joins the samples' values of one field. If they have none, the present outputs stand in."""
    present = [column for column in columns if column is not None]
    return like_outputs(torch.cat(present), batch) if present else batch.outputs.detach()


def _log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator - denominator).clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)


@dataclass(frozen=True)
class PolicyTarget:
    """One sample's inputs to the loss, with a value for each scored token."""

    advantages: Tensor
    old_log_probs: Tensor | None = None
    """None if the step has one update, where they equal the present log-probabilities."""
    reference_log_probs: Tensor | None = None
    sampler_log_probs: Tensor | None = None
    episode_share: float = 1.0
    """This share of its episode's scored tokens is in the sample."""


@dataclass(frozen=True)
class UpdateSize:
    """The size of a whole update, including the samples that were skipped for zero advantage."""

    tokens: int
    episodes: int
    longest_possible: int


@dataclass(frozen=True)
class PolicyLoss(Loss[PolicyTarget]):
    """The policy-gradient loss, with its optional KL and entropy terms."""

    settings: PolicyGradient
    size: UpdateSize
    is_on_policy: bool = True
    """False if older weights than those at the step's start drew some of the rollout."""

    def __call__(self, batch: TokenOutputs) -> dict[str, Tensor]:
        settings, log_probs = self.settings, batch.outputs
        advantages = _joined((target.advantages for target in self.targets), batch)
        loss, means = self._policy_gradient(advantages, batch)
        if settings.kl_loss_coef:
            reference = _joined((target.reference_log_probs for target in self.targets), batch)
            means["kl"] = k3(_log_ratio(reference, log_probs))
            loss = loss + settings.kl_loss_coef * means["kl"]
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * batch.entropy
        reported = {name: term.sum() / self.size.tokens for name, term in means.items()}
        return {"loss": self._normalized(loss, batch), **reported}

    def _policy_gradient(
        self, advantages: Tensor, batch: TokenOutputs
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each token's loss under the correction, and the flags that are reported."""
        settings, log_probs = self.settings, batch.outputs
        correction = chosen_correction(settings, is_on_policy=self.is_on_policy)
        old = _joined((target.old_log_probs for target in self.targets), batch)
        if correction == "none":
            return self._clipped(advantages, old, batch)
        sampled = _joined((target.sampler_log_probs for target in self.targets), batch)
        if correction == "bypass":
            return self._clipped(advantages, sampled, batch)
        if settings.needs_old_policy:
            loss, flags = self._clipped(advantages, old, batch)
        else:
            old, loss, flags = log_probs.detach(), -advantages * log_probs, {}
        ratio = _log_ratio(old, sampled).exp()
        weights = importance_weights(correction, settings, ratio, sampled, advantages)
        return loss * weights, flags | {"corrected_fraction": (weights != ratio).float()}

    def _clipped(
        self, advantages: Tensor, old: Tensor, batch: TokenOutputs
    ) -> tuple[Tensor, dict[str, Tensor]]:
        settings, log_ratio = self.settings, _log_ratio(batch.outputs, old)
        if settings.ratio == "sequence":
            log_ratio = batch.spread(batch.sums(log_ratio) / batch.lengths)
        ratio = log_ratio.exp()
        bounded = ratio.clamp(1 - settings.clip, 1 + (settings.clip_high or settings.clip))
        costs = -advantages
        unclipped = costs * ratio
        loss = torch.maximum(unclipped, costs * bounded)
        if settings.dual_clip:
            loss = torch.where(advantages < 0, loss.minimum(costs * settings.dual_clip), loss)
        return loss, {"clip_fraction": (loss != unclipped).float()}

    def _normalized(self, loss: Tensor, batch: TokenOutputs) -> Tensor:
        match self.settings.loss_normalization:
            case "token":
                return loss.sum() / self.size.tokens
            case "sequence":
                shares = like_outputs([target.episode_share for target in self.targets], batch)
                return (loss / batch.spread(batch.lengths / shares)).sum() / self.size.episodes
            case "constant":
                return loss.sum() / (self.size.episodes * self.size.longest_possible)


@dataclass(frozen=True)
class ValueTarget:
    returns: Tensor
    old_values: Tensor


@dataclass(frozen=True)
class ValueLoss(Loss[ValueTarget]):
    clip: float | None
    tokens: int

    def __call__(self, batch: TokenOutputs) -> dict[str, Tensor]:
        returns = _joined((target.returns for target in self.targets), batch)
        errors = (batch.outputs - returns).square()
        if self.clip is not None:
            old = _joined((target.old_values for target in self.targets), batch)
            bounded = batch.outputs.clamp(old - self.clip, old + self.clip)
            errors = errors.maximum((bounded - returns).square())
        return {"loss": errors.sum() / (2 * self.tokens)}


@dataclass(frozen=True)
class PreferenceLoss(Loss[float]):
    """DPO's loss. Chosen and rejected samples alternate, with the reference's sums as targets."""

    settings: Dpo
    pairs: int
    unit: ClassVar[int] = 2

    def __call__(self, batch: TokenOutputs) -> dict[str, Tensor]:
        beta, smoothing = self.settings.beta, self.settings.label_smoothing
        gains = batch.sums(batch.outputs) - like_outputs(self.targets, batch)
        margins = beta * (gains[0::2] - gains[1::2])
        if self.settings.loss == "ipo":
            per_token = gains / batch.lengths
            loss = (per_token[0::2] - per_token[1::2] - 1 / (2 * beta)).square()
        else:
            loss = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        terms = {"loss": loss, "margin": margins, "accuracy": (1 + margins.sign()) / 2}
        return {name: term.sum() / self.pairs for name, term in terms.items()}


@dataclass(frozen=True)
class LikelihoodLoss(Loss[None]):
    tokens: int

    def __call__(self, batch: TokenOutputs) -> dict[str, Tensor]:
        return {"loss": -batch.outputs.sum() / self.tokens}

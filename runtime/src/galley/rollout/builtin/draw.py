"""Draws one token from each row of logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from galley.errors import RunError
from galley.packing.log_probs import Cutoff
from galley.rollout.sampler import Sampling


@dataclass(frozen=True)
class Draw:
    tokens: list[int]
    log_probs: list[float]
    support: list[int]


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Draw:
    """Inverts each row's distribution at its uniform number, so no row depends on another."""
    support = torch.full((len(logits),), logits.shape[1])
    if sampling.truncates:
        excluded = logits < _smallest_kept(logits, sampling)
        logits = logits.masked_fill(excluded, -torch.inf)
        support = (~excluded).sum(1)
    log_probs = logits.log_softmax(1)
    if sampling.temperature == 0:
        tokens = log_probs.argmax(1, keepdim=True)
    else:
        cumulative = log_probs.exp().cumsum_(1)
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.shape[1] - 1)
        # Rounding in a parallel sum can, very rarely, land on an excluded token.
        if (impossible := log_probs.gather(1, tokens).isinf()).any():
            tokens = torch.where(impossible, log_probs.argmax(1, keepdim=True), tokens)
    chosen = log_probs.gather(1, tokens)[:, 0]
    if not chosen.isfinite().all():
        raise RunError("The model's logits are not finite. A lower optimizer.lr may help.")
    return Draw(tokens[:, 0].tolist(), chosen.tolist(), support.tolist())


def _smallest_kept(logits: Tensor, sampling: Sampling) -> Tensor:
    vocabulary = logits.shape[1]
    likeliest = logits.topk(min(sampling.top_k or vocabulary, vocabulary)).values
    support = Cutoff(sampling.top_k, sampling.top_p).support(likeliest)
    return likeliest.gather(1, support[:, None] - 1)

"""Log-probabilities of chosen tokens, without ever keeping a tokens by vocabulary matrix."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**24
# Stands for minus infinity, whose product with a probability of zero would be NaN.
EXCLUDED = -1e30


def scaled_logits(head_output: Tensor, temperature: float) -> Tensor:
    """The logits of the policy's distribution, for sampler and trainer alike."""
    logits = head_output.float()
    return logits if temperature == 1 else logits.div_(temperature)


def token_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, support: Tensor | None, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and its distribution's entropy, both differentiable.

    With `support`, a distribution holds only that many likeliest tokens, and the target.
    """
    log_probs, entropy = _ChunkedLogProbs.apply(hidden, weight, targets, support, temperature)
    return log_probs, entropy


def _chunks(tokens: int, vocabulary: int) -> Iterator[slice]:
    size = max(1, CHUNK_ELEMENTS // vocabulary)
    return (slice(start, start + size) for start in range(0, tokens, size))


def _truncate(logits: Tensor, targets: Tensor, floor: Tensor) -> None:
    excluded = (logits < floor).scatter_(1, targets, False)
    logits.masked_fill_(excluded, EXCLUDED)


class _ChunkedLogProbs(torch.autograd.Function):
    """The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        support: Tensor | None,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        targets = targets[:, None]
        log_probs, entropy, floors = (
            torch.empty_like(targets, dtype=torch.float32) for _ in range(3)
        )
        for rows in _chunks(len(hidden), len(weight)):
            logits = scaled_logits(hidden[rows] @ weight.T, temperature)
            if support is not None:
                likeliest = logits.topk(int(support[rows].max())).values
                floors[rows] = likeliest.gather(1, support[rows, None] - 1)
                _truncate(logits, targets[rows], floors[rows])
            logits = logits.log_softmax(1)
            log_probs[rows] = logits.gather(1, targets[rows])
            entropy[rows] = -logits.exp().mul_(logits).sum(1, keepdim=True)
        ctx.save_for_backward(hidden, weight, targets, entropy, None if support is None else floors)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return log_probs[:, 0], entropy[:, 0].clone()

    @staticmethod
    def backward(
        ctx: Any, log_prob_grad: Tensor | None, entropy_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, entropy, floors = ctx.saved_tensors
        if log_prob_grad is None:
            log_prob_grad = entropy.new_zeros(len(entropy))
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        for rows in _chunks(len(hidden), len(weight)):
            logits = scaled_logits(hidden[rows] @ weight.T, ctx.temperature)
            if floors is not None:
                _truncate(logits, targets[rows], floors[rows])
            to_target = log_prob_grad[rows, None] / ctx.temperature
            if entropy_grad is None:
                grad = logits.softmax(1).mul_(-to_target)
            else:
                log_probs = logits.log_softmax(1)
                spread = (log_probs + entropy[rows]).mul_(
                    entropy_grad[rows, None] / ctx.temperature
                )
                grad = log_probs.exp_().mul_(spread.add_(to_target).neg_())
            grad = grad.scatter_add_(1, targets[rows], to_target).to(hidden.dtype)
            hidden_grad[rows] = grad @ weight
            if grad.dtype == weight_grad.dtype:
                weight_grad.addmm_(grad.T, hidden[rows])
            else:
                weight_grad += grad.T @ hidden[rows]
        return hidden_grad, weight_grad.to(weight.dtype), None, None, None

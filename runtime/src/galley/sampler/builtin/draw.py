"""Draws one token from each row of logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from galley.errors import RunError
from galley.packing.log_probs import Cutoff, scaled_logits
from galley.sampler.engine import SamplingParams

BLOCK_TOKENS = 128
# In a block of less probability, a float32 uniform number has too few bits left to choose with.
NARROW_BLOCK = 2**-12


@dataclass(frozen=True)
class Draw:
    tokens: list[int]
    log_probs: list[float]
    support: list[int]


def draw_batch(
    head_output: Tensor, uniforms: Sequence[float], params: Sequence[SamplingParams]
) -> Draw:
    """Draws for rows that each have their own parameters. Rows of like settings go together."""
    by_settings: dict[tuple[float, int | None, float], list[int]] = {}
    for row, own in enumerate(params):
        by_settings.setdefault((own.temperature, own.top_k, own.top_p), []).append(row)
    drawn = Draw([0] * len(params), [0.0] * len(params), [0] * len(params))
    for (temperature, _, _), rows in by_settings.items():
        if len(rows) == len(params):
            return draw(scaled_logits(head_output, temperature or 1.0), uniforms, params[0])
        logits = scaled_logits(head_output[rows], temperature or 1.0)
        part = draw(logits, [uniforms[row] for row in rows], params[rows[0]])
        for place, row in enumerate(rows):
            drawn.tokens[row] = part.tokens[place]
            drawn.log_probs[row] = part.log_probs[place]
            drawn.support[row] = part.support[place]
    return drawn


def draw(logits: Tensor, uniforms: Sequence[float], sampling: SamplingParams) -> Draw:
    """Inverts each row's distribution at its uniform number, so no row depends on another."""
    support = torch.full((len(logits),), logits.shape[1])
    if sampling.truncates:
        excluded = logits < _smallest_kept(logits, sampling)
        logits = logits.masked_fill(excluded, -torch.inf)
        support = (~excluded).sum(1)
    largest = logits.amax(1, keepdim=True)
    weights = (logits - largest).exp_()
    # First a block and then a token in it, since a running sum is far slower than a plain one.
    blocks = weights.unflatten(1, (-1, math.gcd(logits.shape[1], BLOCK_TOKENS)))
    sums = torch.sum(blocks, 2, out=torch.empty_like(blocks[..., 0]))  # in the logits' own layout
    if sampling.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        bits = torch.tensor([(u, u * 2**28 % 1) for u in uniforms], device=logits.device)
        block, rest = _invert(sums, bits[:, :1])
        is_narrow = sums.gather(1, block) < NARROW_BLOCK * sums.sum(1, keepdim=True)
        rest = torch.where(is_narrow, bits[:, 1:], rest)
        within = blocks.take_along_dim(block[..., None], 1)[:, 0]
        tokens = block * blocks.shape[2] + _invert(within, rest)[0]
        # Rounding can, very rarely, land on an excluded token.
        if (impossible := weights.gather(1, tokens) == 0).any():
            tokens = torch.where(impossible, logits.argmax(1, keepdim=True), tokens)
    chosen = (logits.gather(1, tokens) - largest)[:, 0] - sums.sum(1).log()
    if not chosen.isfinite().all():
        raise RunError("The model's logits are not finite. A lower optimizer.lr may help.")
    return Draw(tokens[:, 0].tolist(), chosen.tolist(), support.tolist())


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the column on which each uniform number falls, and how far into it."""
    ends = weights.contiguous().cumsum(1)
    points = uniforms * ends[:, -1:]
    columns = torch.searchsorted(ends, points, right=True).clamp_(max=weights.shape[1] - 1)
    left = (ends.gather(1, columns) - points) / weights.gather(1, columns)
    return columns, (1 - left).clamp_(min=0)


def _smallest_kept(logits: Tensor, sampling: SamplingParams) -> Tensor:
    vocabulary = logits.shape[1]
    likeliest = logits.topk(min(sampling.top_k or vocabulary, vocabulary)).values
    support = Cutoff(sampling.top_k, sampling.top_p).support(likeliest)
    return likeliest.gather(1, support[:, None] - 1)

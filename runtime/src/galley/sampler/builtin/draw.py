"""Draws one token from each row of logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from galley.errors import RunError
from galley.packing.log_probs import Cutoff, scaled_logits
from galley.platform.transfers import upload
from galley.sampler.engine import SamplingParams

BLOCK_TOKENS = 128
# In a block of less probability, a float32 uniform number has too few bits left to choose with.
NARROW_BLOCK = 2**-12


class Draw(NamedTuple):
    token: int
    log_prob: float
    support: int
    """The token was drawn from so many of the likeliest."""


def draw_batch(
    head_output: Tensor, uniforms: Sequence[float], params: Sequence[SamplingParams]
) -> list[Draw]:
    """Draws for rows that each have their own parameters, and waits for the device once."""
    by_settings: dict[tuple[float, int | None, float], list[int]] = {}
    for row, own in enumerate(params):
        by_settings.setdefault((own.temperature, own.top_k, own.top_p), []).append(row)
    parts = []
    for (temperature, _, _), rows in by_settings.items():
        outputs = head_output
        if len(rows) < len(params):
            outputs = outputs.index_select(0, upload(torch.tensor(rows), outputs.device))
        logits = scaled_logits(outputs, temperature or 1.0)
        parts.append(_draw(logits, [uniforms[row] for row in rows], params[rows[0]]))
    order = [row for rows in by_settings.values() for row in rows]
    results = [result for _, result in sorted(zip(order, torch.cat(parts).tolist(), strict=True))]
    if not all(math.isfinite(log_prob) for _, log_prob, _ in results):
        raise RunError("The model's logits are not finite. A lower optimizer.lr may help.")
    return [Draw(int(token), log_prob, int(support)) for token, log_prob, support in results]


def _draw(logits: Tensor, uniforms: Sequence[float], sampling: SamplingParams) -> Tensor:
    """Inverts each row's distribution at its uniform number, so no row depends on another.

    It returns each row's `Draw` in float32, which is exact for up to 16 million tokens.
    """
    support = logits.new_full((len(logits), 1), logits.shape[1])
    if sampling.truncates:
        excluded = logits < _smallest_kept(logits, sampling)
        logits = logits.masked_fill(excluded, -torch.inf)
        support = (~excluded).sum(1, keepdim=True).float()
    largest = logits.amax(1, keepdim=True)
    weights = (logits - largest).exp_()
    # First a block and then a token in it, since a running sum is far slower than a plain one.
    blocks = weights.unflatten(1, (-1, math.gcd(logits.shape[1], BLOCK_TOKENS)))
    sums = torch.sum(blocks, 2, out=torch.empty_like(blocks[..., 0]))  # in the logits' own layout
    total = sums.sum(1, keepdim=True)
    if sampling.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        bits = upload(torch.tensor([(u, u * 2**28 % 1) for u in uniforms]), logits.device)
        block, rest = _invert(sums, bits[:, :1])
        rest = torch.where(sums.gather(1, block) < NARROW_BLOCK * total, bits[:, 1:], rest)
        within = blocks.take_along_dim(block[..., None], 1)[:, 0]
        tokens = block * blocks.shape[2] + _invert(within, rest)[0]
    log_probs = logits.gather(1, tokens) - largest - total.log()
    return torch.cat([tokens.float(), log_probs, support], 1)


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the column on which each uniform number falls, and how far into it."""
    weights = weights.contiguous()
    ends = weights.cumsum(1)
    points = uniforms * ends[:, -1:]
    columns = torch.searchsorted(ends, points, right=True).clamp_(max=weights.shape[1] - 1)
    # Rounding can, very rarely, land on a column that has no weight.
    columns = torch.where(weights.gather(1, columns) == 0, weights.argmax(1, keepdim=True), columns)
    left = (ends.gather(1, columns) - points) / weights.gather(1, columns)
    return columns, (1 - left).clamp_(min=0)


def _smallest_kept(logits: Tensor, sampling: SamplingParams) -> Tensor:
    vocabulary = logits.shape[1]
    likeliest = logits.topk(min(sampling.top_k or vocabulary, vocabulary)).values
    support = Cutoff(sampling.top_k, sampling.top_p).support(likeliest)
    return likeliest.gather(1, support[:, None] - 1)

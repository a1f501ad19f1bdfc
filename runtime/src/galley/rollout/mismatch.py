"""Measures whether the trainer scores the distribution that the sampler drew from."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from galley.sampler.base import Trajectory
from galley.trainer.loss import k3

# These limit the mean of exp|error|. Rounding alone stays well below these.
ALARM_LEVELS = {torch.float32: 1.001, torch.bfloat16: 1.05}
CHUNK_TOKENS = 2**16  # stays in the processor's cache


def log_prob_gaps(
    trajectories: Sequence[Trajectory], trainer_log_probs: Sequence[Tensor]
) -> Tensor:
    """Returns the trainer's log-probability of each scored token, minus the sampler's."""
    sampled = np.concatenate([t.log_probs[t.loss_mask] for t in trajectories])
    return torch.cat(list(trainer_log_probs)) - torch.from_numpy(sampled)


def mismatch_metrics(gaps: Tensor, dtype: torch.dtype) -> dict[str, float]:
    """Returns the mismatch metrics. The trainer must have had the weights that the sampler had."""
    errors = (chunk.double() for chunk in gaps.split(CHUNK_TOKENS))
    sums = torch.stack([torch.stack([k3(e).sum(), e.abs().exp().sum()]) for e in errors]).sum(0)
    divergence, multiplicative = (sums / len(gaps)).tolist()
    alarm = not multiplicative <= ALARM_LEVELS[dtype]
    return {
        "train/gen_kl_error": divergence,
        "train/token_mult_prob_error": multiplicative,
        "train/max_logprob_error": gaps.abs_().max().item(),
        "train/mismatch_alarm": int(alarm),
    }

"""Turns hidden states into log-probabilities, under the distribution that the sampler used."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from galley.packing.collectives import Group, stacked
from galley.plan.pass_memory import logits_per_chunk
from galley.platform import Platform
from galley.platform.kernels.head import HeadTask


def scaled_logits(head_output: Tensor, temperature: float) -> Tensor:
    """Returns float32 logits divided by the temperature, as the head's kernels take them."""
    logits = head_output.float()
    return logits if temperature == 1 else logits.div_(temperature)


@dataclass(frozen=True)
class Cutoff:
    """Truncates a distribution by top-k, and then by top-p."""

    top_k: int | None
    top_p: float

    def support(self, likeliest: Tensor) -> Tensor:
        """Returns how many tokens each row keeps, given its `top_k` largest logits, descending."""
        if self.top_p == 1:
            return torch.full((len(likeliest),), likeliest.shape[1], device=likeliest.device)
        return 1 + (likeliest.softmax(1).cumsum(1)[:, :-1] < self.top_p).sum(1)


def token_log_probs(
    platform: Platform,
    hidden: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    support: Tensor | Cutoff | None,
    temperature: float,
    vocabulary_group: Group = None,
    vocabulary: int | None = None,
    max_support: int | None = None,
    get_gradient_sum: Callable[[], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns each target's log-probability and its distribution's entropy, both differentiable.

    `sources` has each target's row of `hidden`. A shared row may predict any number of targets.

    With `support`, each distribution is truncated to its target and its likeliest tokens. A tensor
    gives their number, and a `Cutoff` computes it. `max_support` is a bound on that tensor, without
    which the host has to wait for the device.

    With `vocabulary_group`, `weight` is this rank's shard of the output head, and `hidden` gets
    only that shard's gradient. The tokens from `vocabulary` on get no probability.

    With `get_gradient_sum`, the weight's gradient is added to the float32 sum that it returns.
    """
    group = vocabulary_group
    first = group.rank() * len(weight) if group else 0
    smallest_kept = None
    if support is not None:
        if isinstance(support, Cutoff):
            max_support = support.top_k
        elif max_support is None and len(support):
            max_support = int(support.max())
        smallest_kept = partial(_smallest_kept, support, max_support, temperature, group)
    task = HeadTask(
        sources,
        targets - first if first else targets,
        temperature,
        chunk_rows=max(1, logits_per_chunk(weight.is_cpu, support is not None) // len(weight)),
        used_columns=max(vocabulary - first, 0) if vocabulary else None,
        smallest_kept=smallest_kept,
        from_all_shards=partial(stacked, group=group) if group and group.size() > 1 else None,
        linear=platform.linear,
        add_weight_gradient=platform.add_weight_gradient,
        get_gradient_sum=get_gradient_sum,
    )
    return platform.head(hidden, weight, task)


def _smallest_kept(
    support: Tensor | Cutoff,
    max_support: int | None,
    temperature: float,
    group: Group,
    logits: Tensor,
    rows: slice,
) -> Tensor:
    """Returns the smallest logit in each row's support, among those of all the shards."""
    vocabulary = logits.shape[1] * (group.size() if group else 1)
    candidates = min(max_support or vocabulary, vocabulary)
    likeliest = logits.topk(min(candidates, logits.shape[1])).values
    if group is not None:
        likeliest = stacked(likeliest, group).transpose(0, 1).flatten(1).topk(candidates).values
    if isinstance(support, Cutoff):
        counts = support.support(likeliest.float() / temperature)
    else:
        counts = support[rows]
    return likeliest.gather(1, counts[:, None] - 1)

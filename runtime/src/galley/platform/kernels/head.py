"""Runs the output head in chunks of rows, so that a whole batch's logits never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Minus infinity would give NaN when it is multiplied by a probability of zero.
EXCLUDED = -1e30
BLOCKS, CACHED_LOGITS = 8, 2**19
"""The portable kernel takes a chunk in at least so many blocks. A CPU's stay in its cache."""
VOCABULARY_BLOCKS = 8


def add_weight_gradient(total: Tensor, output_grad: Tensor, rows: Tensor) -> None:
    if total.dtype == rows.dtype:
        total.addmm_(output_grad.T, rows)
        return
    # A product cannot be added in place to another dtype, and a whole one is as large as the head.
    grads = output_grad.chunk(VOCABULARY_BLOCKS, 1)
    for block, own_grad in zip(total.chunk(VOCABULARY_BLOCKS), grads, strict=True):
        block += own_grad.T @ rows


@dataclass(frozen=True)
class HeadTask:
    """Says which tokens the head scores, and under which distribution."""

    sources: Tensor
    """Has each target's row of the hidden states. A row may predict any number of targets."""
    targets: Tensor
    """Has each target's row of the weight. One that is out of range belongs to another shard."""
    temperature: float
    chunk_rows: int
    used_columns: int | None = None
    """The tokens from this one on pad the vocabulary, and get no probability."""
    smallest_kept: Callable[[Tensor, slice], Tensor] | None = None
    """Returns the logit at which each row is truncated, given a chunk's logits and its rows."""
    from_all_shards: Callable[[Tensor], Tensor] | None = None
    """Stacks a tensor with those of the vocabulary's other shards."""
    linear: Callable[[Tensor, Tensor], Tensor] = torch.nn.functional.linear
    add_weight_gradient: Callable[[Tensor, Tensor, Tensor], None] = add_weight_gradient
    get_gradient_sum: Callable[[], Tensor] | None = None
    """Returns a float32 sum to add the weight's gradient to. Autograd then gets none.

    It is a function so that the sum is not allocated before the backward pass.
    """

    def chunks(self) -> list[slice]:
        size = self.chunk_rows
        return [slice(start, start + size) for start in range(0, len(self.sources), size)]


class GradientTerms(NamedTuple):
    """Gives the gradient of a chunk's logits by a few numbers for each row.

    With s = (logits - largest) / temperature, it is exp(s) * (constant + slope * s), and
    `at_target` more in the row's entry of `columns`.
    """

    largest: Tensor
    constant: Tensor
    slope: Tensor | None
    """This is None if the entropy has no gradient."""
    at_target: Tensor
    columns: Tensor


class ChunkedHead:
    """Returns each target's log-probability and its distribution's entropy, both differentiable.

    The methods are the steps that read a chunk, in plain torch. A fused kernel overrides them.
    """

    def __call__(self, hidden: Tensor, weight: Tensor, task: HeadTask) -> tuple[Tensor, Tensor]:
        log_probs, entropy = _Head.apply(hidden, weight, task, self)
        return log_probs, entropy

    def softmax_sums(self, logits: Tensor, temperature: float, sums: Tensor) -> None:
        """Writes each row's largest logit, and its sums of exp(s) and s * exp(s), to `sums`."""
        for rows in _blocks(logits):
            largest = logits[rows].amax(1, keepdim=True).float()
            shifted = _scaled(logits[rows] - largest, temperature)
            weights = shifted.exp()
            total, moment = weights.sum(1), shifted.mul_(weights).sum(1)
            sums[rows] = torch.stack([largest[:, 0], total, moment], 1)
            del shifted, weights

    def to_gradient(self, logits: Tensor, temperature: float, terms: GradientTerms) -> None:
        """Overwrites the logits with their gradient."""
        for rows in _blocks(logits):
            block = logits[rows]
            grad = _scaled(block.float().sub_(terms.largest[rows, None]), temperature)
            factor = terms.constant[rows, None]
            if terms.slope is not None:
                factor = torch.addcmul(factor, grad, terms.slope[rows, None])
            grad.exp_().mul_(factor)
            grad.scatter_add_(1, terms.columns[rows, None], terms.at_target[rows, None])
            if grad is not block:
                block.copy_(grad)
            del grad, factor

    def weight_gradient(
        self, task: HeadTask, total: Tensor | None, grad: Tensor, rows: Tensor
    ) -> Tensor:
        """Returns a chunk's gradient of the weight in float32, added to `total` if there is one."""
        if total is None:
            total = rows.new_zeros(grad.shape[1], rows.shape[1], dtype=torch.float32)
        task.add_weight_gradient(total, grad, rows)
        return total


def _blocks(logits: Tensor) -> list[slice]:
    size = -(-len(logits) // BLOCKS)
    if logits.is_cpu:  # each thread needs a row of its own
        size = min(size, max(CACHED_LOGITS // logits.shape[1], torch.get_num_threads()))
    return [slice(start, start + size) for start in range(0, len(logits), size)]


def _scaled(shifted: Tensor, temperature: float) -> Tensor:
    return shifted if temperature == 1 else shifted.div_(temperature)


class _Logits:
    """Computes a chunk's logits in the weight's dtype, as the sampler does, and truncates them."""

    def __init__(self, task: HeadTask, shard_size: int) -> None:
        self._task = task
        self.columns = task.targets.clamp(0, shard_size - 1)
        self.holds_target = self.columns == task.targets
        self._smallest_kept: dict[int, Tensor] = {}  # so the backward pass does not sort again

    def __call__(self, hidden: Tensor, weight: Tensor, rows: slice) -> Tensor:
        task = self._task
        logits, excluded_logit = task.linear(hidden, weight), EXCLUDED * task.temperature
        if task.used_columns is not None and task.used_columns < len(weight):
            logits[:, task.used_columns :].fill_(excluded_logit)
        if task.smallest_kept is not None:
            if rows.start not in self._smallest_kept:
                self._smallest_kept[rows.start] = task.smallest_kept(logits, rows)
            excluded, columns = logits < self._smallest_kept[rows.start], self.columns[rows, None]
            stays_excluded = excluded.gather(1, columns) & ~self.holds_target[rows, None]
            logits.masked_fill_(excluded.scatter_(1, columns, stays_excluded), excluded_logit)
        return logits


def _merged(shards: Tensor, temperature: float) -> tuple[Tensor, ...]:
    """Returns the whole vocabulary's sums and target logit, given [shards, rows, 4] of them."""
    largest, total, moment, at_target = shards.unbind(2)
    overall = largest.amax(0)
    shift = (largest - overall) / temperature
    share = shift.exp()
    moment = share * moment + (share * shift) * total
    return overall, (share * total).sum(0), moment.sum(0), at_target.sum(0)


class _Head(torch.autograd.Function):
    """Saves one chunk of logits for the backward pass, which recomputes the others."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, task: HeadTask, kernel: ChunkedHead
    ) -> tuple[Tensor, Tensor]:
        logits_of = _Logits(task, len(weight))
        sums = hidden.new_empty(len(task.sources), 4, dtype=torch.float32)
        ctx.kept = []
        for rows in reversed(task.chunks()):
            ctx.kept.clear()
            logits = logits_of(hidden.index_select(0, task.sources[rows]), weight, rows)
            kernel.softmax_sums(logits, task.temperature, sums[rows, :3])
            sums[rows, 3:] = logits.gather(1, logits_of.columns[rows, None])
            ctx.kept.append(logits)
            del logits
        largest, total, moment, at_target = sums.unbind(1)
        if task.from_all_shards is not None:
            at_target.mul_(logits_of.holds_target)
            shards = task.from_all_shards(sums)
            largest, total, moment, at_target = _merged(shards, task.temperature)
        log_total, mean = total.log(), moment / total
        ctx.save_for_backward(hidden, weight, largest.contiguous(), total, mean)
        ctx.task, ctx.kernel, ctx.logits_of = task, kernel, logits_of
        ctx.set_materialize_grads(False)
        return _scaled(at_target - largest, task.temperature) - log_total, log_total - mean

    @staticmethod
    def backward(
        ctx: Any, log_prob_grad: Tensor | None, entropy_grad: Tensor | None
    ) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, largest, total, mean = ctx.saved_tensors
        task, kernel, logits_of = ctx.task, ctx.kernel, ctx.logits_of
        # Of s, the log-probability has the gradient onehot - p, and the entropy p * (mean - s).
        if log_prob_grad is None:
            log_prob_grad = torch.zeros_like(total)
        at_target = log_prob_grad / task.temperature
        constant, slope = -at_target / total, None
        if entropy_grad is not None:
            slope = entropy_grad / (total * -task.temperature)
            constant -= slope * mean
        terms = largest, constant, slope, at_target * logits_of.holds_target, logits_of.columns

        hidden_grad, weight_grad = torch.zeros_like(hidden), None
        sums_in_place = ctx.needs_input_grad[1] and task.get_gradient_sum is not None
        if sums_in_place:
            weight_grad = task.get_gradient_sum()
        for rows in task.chunks():
            chunk = hidden.index_select(0, task.sources[rows])
            grad = ctx.kept.pop() if ctx.kept else logits_of(chunk, weight, rows)
            own: list[Any] = [None if term is None else term[rows] for term in terms]
            kernel.to_gradient(grad, task.temperature, GradientTerms(*own))
            hidden_grad.index_add_(0, task.sources[rows], task.linear(grad, weight.T))
            if ctx.needs_input_grad[1]:
                weight_grad = kernel.weight_gradient(task, weight_grad, grad, chunk)
            del grad
        if sums_in_place or not ctx.needs_input_grad[1]:
            return hidden_grad, None, None, None
        if weight_grad is None:  # a rank with no target still takes part in the reduction
            weight_grad = torch.zeros_like(weight)
        return hidden_grad, weight_grad.to(weight.dtype), None, None

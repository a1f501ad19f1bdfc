"""Computes the expert load and the load-balancing loss of one packed batch.

Both are defined per sample, with a shared prompt counted for each of its samples. The usual loss
over a micro-batch would depend on how a step is divided into micro-batches.
"""

from typing import Any

import torch
from torch import Tensor

from galley.packing.batch import PackedBatch
from galley.packing.collectives import Group, summed


class RoutingMonitor:
    def __init__(
        self, batch: PackedBatch, loss_scale: float, own_tokens: slice, group: Group
    ) -> None:
        """Each layer adds `loss_scale` times the sum of its samples' losses to the loss."""
        self._batch, self._loss_scale = batch, loss_scale
        self._own_tokens, self._group = own_tokens, group
        # These are keyed by layer, so that a recomputed layer is not counted twice.
        self.loads: dict[int, Tensor] = {}
        self.imbalance: dict[int, Tensor] = {}
        """Each layer's sum of the samples' unscaled losses. Even routing gives 1 per sample."""

    def watch(self, layer: int, logits: Tensor, top_k: int) -> Tensor:
        batch, experts = self._batch, logits.shape[1]
        segment = batch.segments.of_token[self._own_tokens]
        real = batch.real[self._own_tokens, None]
        probabilities = logits.float().softmax(1) * real
        chosen = torch.zeros_like(probabilities).scatter_(1, logits.topk(top_k).indices, 1.0) * real
        # The extra last row stands for a segment that a sample lacks.
        empty = chosen.new_zeros(len(batch.segments.lengths) + 1, 2, experts)
        totals = empty.index_add(0, segment, torch.stack([chosen, probabilities.detach()], 1))
        counts, mass = summed(totals, self._group)[batch.sample_segments].sum(1).unbind(1)
        tokens = counts.sum(1, keepdim=True) / top_k
        load = experts * counts / (top_k * tokens**2)
        self.loads[layer], self.imbalance[layer] = counts.sum(0), (load * mass).sum()
        if not self._loss_scale:
            return logits
        owners = batch.sample_segments.flatten() % len(empty)
        by_segment = empty[:, 0].index_add(0, owners, load.repeat_interleave(2, 0))
        loss = self._loss_scale * (probabilities * by_segment[segment]).sum()
        attached: Tensor = _AttachAuxLoss.apply(logits, loss)
        return attached


class _AttachAuxLoss(torch.autograd.Function):
    """Backpropagates `loss` when the backward pass reaches `tensor`, on any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)

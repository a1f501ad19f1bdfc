"""Chooses the experts of one packed batch, and computes their load and load-balancing loss.

The last two are defined per sample, with a shared prefix counted for each of its samples. The
usual loss over a micro-batch would depend on how a step is divided into micro-batches.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from galley.packing.batch import PackedBatch
from galley.packing.collectives import Group, summed
from galley.platform.transfers import upload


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
        self.disagreements: dict[int, Tensor] = {}
        """Each layer's count of replayed tokens whose router chose otherwise, and of all those."""
        self._loss_weights: dict[int, Tensor] = {}
        """Each layer's derivative of its losses by a token's probabilities, for each piece."""

    @property
    def replays(self) -> bool:
        return self._batch.replay is not None

    def choose(self, layer: int, own_choice: Tensor) -> Tensor:
        """Returns each token's experts: those to replay, or else the router's own choice."""
        if not self.replays:
            return own_choice
        routes, is_replayed = self._own_replay
        replayed = routes[:, layer].long()
        if layer not in self.disagreements:
            agrees = (replayed[:, :, None] == own_choice[:, None]).any(2).all(1)
            flags = torch.stack([is_replayed & ~agrees, is_replayed], 1).float()
            piece, _, pieces = self._pieces
            by_piece = flags.new_zeros(len(self._cuts), 2).index_add_(0, piece, flags)
            self.disagreements[layer] = summed(by_piece, self._group).index_select(0, pieces).sum(0)
        return torch.where(is_replayed[:, None], replayed, own_choice)

    def watch(self, layer: int, logits: Tensor, choice: Tensor) -> Tensor:
        """Records the load of this choice. Returns the logits, which now carry any router loss."""
        if layer not in self.loads:
            self._record(layer, logits.detach(), choice)
        if not self._loss_scale:
            return logits
        weights = self._loss_weights[layer].index_select(0, self._pieces[0])
        loss = self._loss_scale * (logits.float().softmax(1) * weights).sum()
        attached: Tensor = _AttachAuxLoss.apply(logits, loss)
        return attached

    def _record(self, layer: int, logits: Tensor, choice: Tensor) -> None:
        (piece, samples, pieces), experts, top_k = self._pieces, logits.shape[1], choice.shape[1]
        probabilities = logits.float().softmax(1)
        chosen = torch.zeros_like(probabilities).scatter_(1, choice, 1.0)
        by_piece = chosen.new_zeros(len(self._cuts), 2, experts)
        totals = by_piece.index_add(0, piece, torch.stack([chosen, probabilities], 1))
        totals = summed(totals, self._group).index_select(0, pieces)
        by_sample = chosen.new_zeros(len(self._batch.spans), 2, experts)
        counts, mass = by_sample.index_add_(0, samples, totals).unbind(1)
        tokens = counts.sum(1, keepdim=True) / top_k
        load = experts * counts / (top_k * tokens**2)
        self.loads[layer], self.imbalance[layer] = counts.sum(0), (load * mass).sum()
        if self._loss_scale:
            of_pieces = load.index_select(0, samples)
            self._loss_weights[layer] = by_piece[:, 0].index_add(0, pieces, of_pieces)

    @cached_property
    def _own_replay(self) -> tuple[Tensor, Tensor]:
        assert self._batch.replay is not None
        routes, has_route = (column[self._own_tokens] for column in self._batch.replay)
        device = self._batch.tokens.device
        experts = torch.from_numpy(routes.astype(np.int32))
        return upload(experts, device), upload(torch.tensor(has_route), device)

    @cached_property
    def _cuts(self) -> list[int]:
        """Returns the starts of the row's pieces. A sample has each piece wholly or not at all."""
        return sorted({0, *(cut for spans in self._batch.spans for span in spans for cut in span)})

    @cached_property
    def _pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the piece of each own token, and pairs of a sample and one of its pieces."""
        batch, numbers = self._batch, {cut: number for number, cut in enumerate(self._cuts)}
        pairs = [
            (sample, piece)
            for sample, spans in enumerate(batch.spans)
            for start, end in spans
            for piece in range(numbers[start], numbers[end])
        ]
        lengths = torch.tensor([*self._cuts, len(batch.tokens)]).diff()
        of_token, device = torch.repeat_interleave(lengths)[self._own_tokens], batch.tokens.device
        samples, pieces = upload(of_token.new_tensor(pairs).view(-1, 2).T.contiguous(), device)
        return upload(of_token, device), samples, pieces


class _AttachAuxLoss(torch.autograd.Function):
    """Backpropagates `loss` when the backward pass reaches `tensor`, on any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)

"""Defines the mixture-of-experts block of Megatron's layers.

Megatron's own has a parameter for each expert, which a grouped product would have to stack in
every pass. Its token dispatcher also makes the host wait for the device three times a layer.
"""

from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn
from torch.nn.functional import linear

from galley.platform import Platform
from galley.platform.kernels.experts import count_rows, inverse, reordered, sorting_order


class Dispatch(NamedTuple):
    """Says which rows a layer exchanges with the other ranks that hold its experts."""

    chosen: Tensor
    counts: Tensor
    """Counts the rows that arrive, as [ranks, this rank's experts]."""
    sent: list[int]
    received: list[int]


class Weight(nn.Module):
    """Holds a router's weight or a stack of experts, and returns it with any adapter."""

    def __init__(self, *shape: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype))

    def forward(self) -> Any:
        return with_adapter(self, self.weight)


def with_adapter(module: Any, weight: Tensor) -> Any:
    """Returns a router's weight or a stack of experts, with any adapter of the module on it."""
    return module.with_adapter(weight) if hasattr(module, "with_adapter") else weight


class ExpertBlock(nn.Module):
    """Routes this rank's tokens to the experts, which EP divides by number and ETP by width."""

    platform: Platform

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config, dtype, hidden = config, config.params_dtype, config.hidden_size
        self._group = parallel_state.get_expert_tensor_and_model_parallel_group()
        self._etp = config.expert_tensor_parallel_size
        self._own = config.num_moe_experts // config.expert_model_parallel_size
        width = config.moe_ffn_hidden_size // self._etp
        self.router = Weight(config.num_moe_experts, hidden, dtype=dtype)
        vars(self.router.weight)["sequence_parallel"] = config.sequence_parallel
        self.gate_up = Weight(self._own, 2 * width, hidden, dtype=dtype)
        self.down = Weight(self._own, hidden, width, dtype=dtype)
        self.shared_experts = None
        if config.moe_shared_expert_intermediate_size is not None:
            linears = MLPSubmodules(
                linear_fc1=tensor_parallel.ColumnParallelLinear,
                linear_fc2=tensor_parallel.RowParallelLinear,
            )
            groups = ProcessGroupCollection.use_mpu_process_groups(["tp"])
            self.shared_experts = SharedExpertMLP(
                config, linears, config.moe_shared_expert_gate, groups
            )

    def note_call(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Keeps what the layer is called with, as its pre-hook, since it passes none of that on."""
        self._layer, self._params = layer.layer_number - 1, kwargs["packed_seq_params"]

    def forward(self, hidden: Tensor, padding_mask: None = None) -> tuple[Tensor, None]:
        config, tokens = self._config, hidden[:, 0]
        dispatch = self._params.dispatches.get(self._layer)
        weights, chosen = self._params.mixer.route(
            self._layer,
            linear(tokens.float(), self.router().float()),
            config.moe_router_topk,
            normalize=not config.moe_router_pre_softmax,
            chosen=dispatch.chosen if dispatch else None,
        )
        ranks_of_microbatch = config.tensor_model_parallel_size * config.context_parallel_size
        if self._group.size() == 1:
            output = self.platform.experts(tokens, chosen, weights, self.gate_up(), self.down())
        elif self._group.size() == self._etp and ranks_of_microbatch % self._etp == 0:
            output = self._by_gathering(tokens, chosen, weights)
        else:
            output = self._by_dispatching(tokens, chosen, weights, dispatch)
        if self.shared_experts is None:
            return output[:, None], None
        return output[:, None] + self.shared_experts(hidden), None

    def _by_gathering(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Runs ETP alone, on ranks that have equally many tokens, so that no size is exchanged."""
        tokens, chosen, weights = (
            tensor_parallel.gather_from_sequence_parallel_region(own, group=self._group)
            for own in (tokens, chosen, weights)
        )
        terms = self.platform.experts(tokens, chosen, weights, self.gate_up(), self.down())
        output: Tensor = tensor_parallel.reduce_scatter_to_sequence_parallel_region(
            terms, group=self._group
        )
        return output

    def _by_dispatching(
        self, tokens: Tensor, chosen: Tensor, weights: Tensor, dispatch: Dispatch | None
    ) -> Tensor:
        """Sends a copy of each token to each rank that holds all or part of a chosen expert."""
        platform, group, parts = self.platform, self._group, chosen
        if self._etp > 1:  # each part of an expert is then numbered as if it were an expert
            etp_ranks = torch.arange(self._etp, device=chosen.device)
            ranks = (chosen // self._own * self._etp)[..., None] + etp_ranks
            parts = (ranks * self._own + (chosen % self._own)[..., None]).flatten(1)
            weights = weights[..., None].expand(-1, -1, self._etp).flatten(1)
        rows, places = platform.permute(tokens, parts)
        if dispatch is None:
            dispatch = self._params.dispatches[self._layer] = self._exchange_counts(chosen, parts)
        rows = tensor_parallel.all_to_all(group, rows, dispatch.received, dispatch.sent)
        is_sorted = self._own == 1 or not len(rows)
        order = None if is_sorted else _order_by_expert(dispatch.counts, len(rows))
        rows = rows if order is None else reordered(rows, order)
        rows = platform.sorted_experts(rows, dispatch.counts.sum(0), self.gate_up(), self.down())
        rows = rows if order is None else reordered(rows, inverse(order))
        rows = tensor_parallel.all_to_all(group, rows, dispatch.sent, dispatch.received)
        return platform.unpermute(rows, weights, places)

    def _exchange_counts(self, chosen: Tensor, parts: Tensor) -> Dispatch:
        """Makes the layer's one host wait: an all-to-all takes its sizes from the host."""
        sent = count_rows(parts, self._group.size() * self._own).view(-1, self._own)
        received = tensor_parallel.all_to_all(self._group, sent)
        return Dispatch(chosen, received, *torch.stack([sent, received]).sum(2).tolist())


def _order_by_expert(counts: Tensor, rows: int) -> Tensor:
    """Returns the order that sorts by expert the rows that arrive sorted by their sender first."""
    numbers = torch.arange(rows, device=counts.device)
    runs = torch.searchsorted(counts.flatten().cumsum(0), numbers, right=True)
    return sorting_order(runs % counts.shape[1])

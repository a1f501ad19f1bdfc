"""Combines the results of a batch's micro-batches."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from galley.trainer.microbatch import MicrobatchResult


@dataclass(frozen=True)
class BatchResult:
    outputs: list[Tensor]
    """Holds each sample's log-probabilities (or a critic's values) at its scored tokens."""
    sums: dict[str, float]
    """Holds each term of the loss, summed over the batch."""
    observations: dict[str, float]
    """Holds the metrics of the model itself: entropy and expert load."""
    computed_tokens: int
    """Counts the tokens of all the micro-batches, without padding."""

    @classmethod
    def gather(cls, results: Iterable[MicrobatchResult], computed_tokens: int) -> Self:
        outputs: dict[int, Tensor] = {}
        sums: dict[str, float] = defaultdict(float)
        loads: dict[int, Tensor] = {}
        entropy = imbalance = replayed = disagreeing = 0.0
        for result in results:
            outputs |= result.outputs
            if result.entropy is not None:
                entropy += result.entropy.item()
            if result.expert_imbalance is not None:
                imbalance += sum(result.expert_imbalance.tolist())
            if result.routes is not None:
                disagreeing += result.routes[0].item()
                replayed += result.routes[1].item()
            for name, value in result.sums.items():
                sums[name] += value.item()
            for layer, load in result.expert_loads.items():
                loads[layer] = load + loads.get(layer, 0)
        observations = {"train/entropy": entropy / max(sum(map(len, outputs.values())), 1)}
        if loads:
            table = torch.stack(list(loads.values()))
            observations |= {
                "moe/max_load": (table.amax(1) / table.mean(1)).max().item(),
                "moe/idle_experts": (table == 0).float().mean().item(),
                "moe/aux_loss": imbalance / (len(outputs) * len(loads)),
            }
        if replayed:
            observations["moe/routing_disagreement"] = disagreeing / replayed
        in_order = [outputs[index] for index in range(len(outputs))]
        return cls(in_order, dict(sums), observations, computed_tokens)

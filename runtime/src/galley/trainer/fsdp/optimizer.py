"""Runs AdamW on float32 master weights."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from galley.plan.parameter_groups import ParamGroup
from galley.recipe.schema import Optimizer
from galley.trainer.clipping import clip
from galley.weights.state_files import MOMENTS


class MasterOptimizer:
    def __init__(
        self, masters: dict[str, Tensor], settings: Optimizer, param_groups: dict[str, ParamGroup]
    ) -> None:
        self._masters, self._settings = masters, settings
        groups: list[dict[str, Any]] = [
            {
                "params": [m for name, m in masters.items() if param_groups[name] == group],
                **asdict(group),
            }
            for group in sorted(set(param_groups.values()))
        ]
        self._adamw = torch.optim.AdamW(
            groups,
            betas=(settings.beta1, settings.beta2),
            eps=settings.eps,
            fused=True,
        )
        # The state is made now, so that a checkpoint can be saved or loaded before the first step.
        for master in masters.values():
            self._adamw.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
            self._adamw.state[master]["step"] = torch.zeros((), device=master.device)

    def step(self, gradients: dict[str, Tensor], norm: float, lr: float) -> None:
        """Clips the gradients by `norm`, their norm over all ranks, and updates the masters."""
        clip(list(gradients.values()), norm, self._settings.max_grad_norm)
        for name, master in self._masters.items():
            master.grad = gradients[name]
        for group in self._adamw.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self._adamw.step()

    def moment(self, kind: str, name: str) -> Tensor:
        moment: Tensor = self._adamw.state[self._masters[name]][kind]
        return moment

    def moments(self) -> list[Tensor]:
        return [self.moment(kind, name) for name in self._masters for kind in MOMENTS]

    @property
    def updates(self) -> int:
        return int(next(iter(self._adamw.state.values()))["step"])

    @updates.setter
    def updates(self, count: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(count)

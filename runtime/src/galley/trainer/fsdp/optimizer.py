"""AdamW over float32 master weights."""

from typing import Any

import torch
from torch import Tensor

from galley.recipe.schema import Optimizer

MOMENTS = ("exp_avg", "exp_avg_sq")


class MasterOptimizer:
    def __init__(self, masters: dict[str, Tensor], settings: Optimizer) -> None:
        self._masters, self._settings = masters, settings
        groups: list[dict[str, Any]] = [
            {"params": [m for m in masters.values() if m.ndim > 1]},
            {"params": [m for m in masters.values() if m.ndim == 1], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(
            groups,
            betas=(settings.beta1, settings.beta2),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        # Made now, so that there is state to save and to load into before the first step.
        for master in masters.values():
            self._adamw.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
            self._adamw.state[master]["step"] = torch.zeros((), device=master.device)

    def step(self, lr: float) -> float:
        masters = list(self._masters.values())
        for master in masters:
            if master.grad is None:  # AdamW would skip it, although its momentum still moves it
                master.grad = torch.zeros_like(master)
        norm = torch.nn.utils.get_total_norm([m.grad for m in masters if m.grad is not None])
        if norm.isfinite():
            if self._settings.max_grad_norm is not None:
                torch.nn.utils.clip_grads_with_norm_(masters, self._settings.max_grad_norm, norm)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
        self._adamw.zero_grad()
        return float(norm)

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{moment}/{name}": self._adamw.state[master][moment]
            for name, master in self._masters.items()
            for moment in MOMENTS
        }

    @property
    def updates(self) -> int:
        return int(next(iter(self._adamw.state.values()))["step"])

    @updates.setter
    def updates(self, count: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(count)

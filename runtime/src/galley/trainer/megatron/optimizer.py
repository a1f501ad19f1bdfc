"""Wraps the stages of one rank in Megatron's DDP and distributed optimizer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamWithNamePredicate
from torch import Tensor

from galley.errors import InputError
from galley.packing.collectives import summed
from galley.plan.parameter_groups import ParamGroup
from galley.recipe.schema import Optimizer
from galley.trainer.backend import GRADIENT
from galley.trainer.clipping import clip, total_norm
from galley.trainer.megatron.model import Stage
from galley.trainer.megatron.overlap import Overlap
from galley.trainer.megatron.weights import Binding, Span
from galley.weights.state_files import MOMENTS, WEIGHT


class ShardedOptimizer:
    def __init__(
        self,
        stages: Sequence[Stage],
        bindings: Sequence[Binding],
        settings: Optimizer,
        param_groups: Mapping[str, ParamGroup],
    ) -> None:
        config = stages[0].config
        self.overlap = Overlap(stages)
        self.chunks, self._max_norm = self.overlap.chunks, settings.max_grad_norm
        self._chain = get_megatron_optimizer(
            OptimizerConfig(
                lr=1.0,
                adam_beta1=settings.beta1,
                adam_beta2=settings.beta2,
                adam_eps=settings.eps,
                use_distributed_optimizer=True,
                bf16=config.bf16,
                params_dtype=config.params_dtype,
            ),
            self.chunks,
            config_overrides=_overrides(bindings, param_groups),
        )
        self.parts: list[Any] = list(self._chain.chained_optimizers)
        """Holds one optimizer for the dense layers, and another for any experts."""
        self._partial: dict[dist.ProcessGroup, list[Tensor]] = {}
        """Lists the gradients of which each rank of a group holds one term."""
        for binding in bindings:
            if binding.has_partial_gradient and binding.group.size() > 1:
                self._partial.setdefault(binding.group, []).append(binding.parameter.main_grad)
        self._reduced = False
        self._updates = 0
        # torch's AdamW makes its state at the first step, but a checkpoint may come sooner.
        for optimizer, master in self._masters():
            optimizer.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
        self.set_updates(0)
        for part in self.parts:
            if isinstance(part.optimizer, torch.optim.AdamW):  # no vendor's fused Adam is installed
                for group in part.optimizer.param_groups:
                    group["fused"] = True  # the default needs a temporary as large as the masters

    @property
    def updates(self) -> int:
        return self._updates

    def set_updates(self, count: int) -> None:
        self._updates = count
        for optimizer, master in self._masters():
            if isinstance(optimizer, torch.optim.AdamW):
                optimizer.state[master]["step"] = torch.tensor(float(count), device=master.device)
        for part in self.parts:  # vendors' fused optimizers count steps in the group
            for group in part.param_groups:
                group["step"] = count

    def reduce_gradients(self) -> None:
        """Sums what TP ranks and a tied head's stages hold. The passes have summed over DP."""
        if not self._reduced:
            for group, gradients in self._partial.items():
                whole = summed(torch.cat([gradient.view(-1) for gradient in gradients]), group)
                parts = whole.split([gradient.numel() for gradient in gradients])
                for gradient, part in zip(gradients, parts, strict=True):
                    gradient.view(-1).copy_(part)
            finalize_model_grads(self.chunks)
            self._reduced = True

    def step(self, lr: float | None, device: torch.device) -> float:
        """Updates this rank's share, and starts to gather the others. `overlap` waits for them."""
        self.overlap.wait()
        self.reduce_gradients()
        self._chain.prepare_grads()
        # Without Transformer Engine, Megatron's own norm waits for the host once for each tensor.
        counted = [grad for part in self.parts for grad in part.get_main_grads_for_grad_norm()]
        norm = total_norm(counted, device, dist.group.WORLD)
        if lr is not None and math.isfinite(norm):
            gradients = [master.grad for _, master in self._masters() if master.grad is not None]
            clip(gradients, norm, self._max_norm)
            for part in self.parts:
                for group in part.param_groups:
                    group["lr"], group["weight_decay"] = lr * group["max_lr"], group["wd_mult"]
            self._chain.step_with_ready_grads()
            self.overlap.start_gathers()
            self._updates += 1
        self._chain.zero_grad()
        self.overlap.zero_gradients()
        self._reduced = False
        return norm

    def own_span(self, kind: str, parameter: Any) -> Span:
        """Returns this rank's share of a parameter's master weight, moment or reduced gradient."""
        part = next(p for p in self.parts if any(parameter in b.param_index_map for b in p.buffers))
        if parameter not in part.model_param_gbuf_map:
            return Span(0, torch.empty(0))
        share = part._get_model_param_range_map(parameter)["param"]
        if kind == GRADIENT:
            return Span(share.start, parameter.main_grad.view(-1)[share.start : share.end])
        state = part._get_main_param_and_optimizer_states(parameter)
        return Span(share.start, state["param" if kind == WEIGHT else kind].detach())

    def refresh_parameters(self) -> None:
        """Rounds each rank's masters into the parameters, and all-gathers those, as a step does."""
        for part in self.parts:
            part._copy_main_params_to_model_params()
        self.overlap.start_gathers()

    def gradient_tensors(self) -> list[Tensor]:
        return [buffer.grad_data for chunk in self.chunks for buffer in chunk.all_buffers]

    def state_tensors(self) -> list[Tensor]:
        moments = [optimizer.state[m][name] for optimizer, m in self._masters() for name in MOMENTS]
        # In float32 the masters are views of the weights.
        return moments + [master for _, master in self._masters() if self.chunks[0].config.bf16]

    def _masters(self) -> Iterator[tuple[Any, Tensor]]:
        for part in self.parts:
            for group in part.param_groups:
                yield from ((part.optimizer, master) for master in group["params"])


def _overrides(
    bindings: Sequence[Binding], param_groups: Mapping[str, ParamGroup]
) -> dict[Any, Any]:
    """Returns Megatron's overrides: `max_lr` holds a group's LR factor, and `wd_mult` its decay."""
    members: dict[ParamGroup, set[Any]] = {
        param_group: set() for param_group in param_groups.values()
    }
    for binding in bindings:
        names = binding.fusion.sources
        if len({param_groups[name] for name in names}) > 1:
            raise InputError(
                f"Megatron holds {', '.join(names)} as one parameter, so optimizer.no_weight_decay "
                "and optimizer.lr_scale must treat them alike."
            )
        members[param_groups[names[0]]].add(binding.parameter)
    return {
        ParamKey(
            with_name_predicate=ParamWithNamePredicate(str(param_group), partial(_is_in, group))
        ): {
            "max_lr": param_group.lr_factor,
            "wd_mult": param_group.weight_decay,
        }
        for param_group, group in members.items()
    }


def _is_in(parameters: set[Any], parameter: Any, name: str) -> bool:
    return parameter in parameters

"""Trains a transformers model with FSDP2, or unsharded on a lone rank that does not offload it."""

import math
from collections.abc import Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from galley.cluster.worker import Worker
from galley.model.causal import CausalModel
from galley.model.joined import join_projections
from galley.plan.parameter_groups import param_groups
from galley.plan.placement import is_sharded
from galley.trainer.backend import GRADIENT, PARAMETER, Backend, Part
from galley.trainer.clipping import total_norm
from galley.trainer.fsdp.optimizer import MasterOptimizer
from galley.trainer.fsdp.precision import lower_precision, refresh_from_masters
from galley.trainer.fsdp.sharding import (
    context_group,
    local,
    prepare_microbatch,
    reshard,
    shard_model,
)
from galley.trainer.fsdp.vocabulary_gradients import accumulate_by_rows, gradient_sum
from galley.trainer.microbatch import Microbatch, MicrobatchResult
from galley.trainer.shard import Groups, Shard
from galley.trainer.spec import TrainerSpec
from galley.weights.adapter_files import starting_values
from galley.weights.blocks import Block, row_box
from galley.weights.state_files import WEIGHT, own_rows


class FsdpBackend(Backend):
    def __init__(self, spec: TrainerSpec, worker: Worker) -> None:
        super().__init__(spec, worker)
        settings, source = spec.settings, spec.source
        self._world = dist.group.WORLD if is_sharded(settings, self._ranks) else None
        context = context_group(settings.cp)
        self._groups = Groups(context=context, routed_tokens=context)
        self._boxes = {
            name: row_box(tensor.shape, own_rows(tensor.shape[0], worker.rank, self._ranks))
            for name, tensor in spec.tensors.items()
        }

        self.model = CausalModel(source, worker.platform, self.dtype, spec.adapter)
        trained = spec.trained
        for name, parameter in self.model.tensors().items():
            parameter.requires_grad_(spec.optimizer is not None and name in trained)
        self.model.cast_parameters(self.dtype, frozen_only=True)
        if settings.recompute:
            self.model.recompute_layers()
        if self._world:
            offload = settings.offload_params
            shard_model(self.model, worker.device, self.dtype, offload, spec.unsharded)
        self.model.materialize(worker.device, parameters_on_host=settings.offload_params)
        self._has_own_masters = (
            not self._world and self.dtype != torch.float32 and bool(spec.optimizer)
        )
        if not (self._world or self._has_own_masters):
            join_projections(self.model, worker.platform)
        parameters = self.model.tensors()
        self._read_weights(parameters)
        self._parameters = {name: p for name, p in parameters.items() if name in trained}
        self._base = {name: p for name, p in parameters.items() if name not in trained}
        self._masters = {name: local(parameter) for name, parameter in self._parameters.items()}
        if self._has_own_masters:
            lower_precision(self.model, worker.platform, self.dtype, self._masters)
        # FSDP2 has to see each gradient, so only a lone rank adds these two to their sums itself.
        embedding, self._get_head_sum = self.model.model.embed_tokens, None
        if not self._world and (holder := self._holder_of(embedding.weight)) is not None:
            accumulate_by_rows(embedding, holder)
        if not self._world and (holder := self._holder_of(self.model.head_weight)) is not None:
            self._get_head_sum = partial(gradient_sum, holder)
        self._optimizer = (
            None
            if spec.optimizer is None
            else MasterOptimizer(
                self._masters, spec.optimizer, param_groups(spec.optimizer, trained)
            )
        )

    def data_rank(self) -> int:
        return self.worker.rank // self.spec.settings.cp

    def compute(self, microbatches: list[Microbatch]) -> list[MicrobatchResult]:
        results = []
        for number, microbatch in enumerate(microbatches, 1):
            if self._world:
                is_last = number == len(microbatches)
                prepare_microbatch(self.model, self.spec.unsharded, is_last=is_last)
            shard = Shard(microbatch, self.worker, self._groups)
            with torch.set_grad_enabled(microbatch.loss is not None):
                hidden = self.model(shard.tokens, shard.positions, shard.mixer)
                loss = shard.loss(hidden, self.model.head_weight, self.spec, self._get_head_sum)
                if microbatch.loss is not None:
                    torch.autograd.backward(loss)
            results += shard.results()
        if self._world:
            reshard(self.model)
        return MicrobatchResult.on_host(results)

    def step(self, lr: float | None) -> float:
        assert self._optimizer is not None
        gradients = {name: self._local_gradient(name) for name in self._masters}
        norm = total_norm(list(gradients.values()), self.worker.device, self._world)
        if lr is not None and math.isfinite(norm):
            self._optimizer.step(gradients, norm, lr)
        for tensor in (*self._parameters.values(), *self._masters.values()):
            tensor.grad = None
        self._refresh_from_masters()
        return norm

    def blocks(self, kind: str, name: str) -> list[Block]:
        if kind == PARAMETER:  # not from the masters, which may be offloaded with the optimizer
            values = local(self._parameters[name] if name in self._parameters else self._base[name])
        elif kind == GRADIENT:
            values = self._local_gradient(name)
        elif kind == WEIGHT:
            values = self._masters[name]
        else:
            assert self._optimizer is not None
            values = self._optimizer.moment(kind, name)
        return [Block(self._boxes[name], values)] if len(values) else []

    def tensors(self, part: Part) -> list[Tensor]:
        if part == "base":
            return [local(parameter) for parameter in self._base.values()]
        if part == "weights":
            return [local(parameter) for parameter in self._parameters.values()]
        if part == "gradients":
            return [local(t.grad) for t in self._gradient_holders().values() if t.grad is not None]
        if self._optimizer is None:
            return []
        masters = self._masters.values() if self._has_own_masters else ()
        return [*self._optimizer.moments(), *masters]

    @property
    def updates(self) -> int:
        return self._optimizer.updates if self._optimizer else 0

    def _finish_loading(self, updates: int) -> None:
        if self._optimizer:
            self._optimizer.updates = updates
        self._refresh_from_masters()

    def _read_weights(self, parameters: Mapping[str, Tensor]) -> None:
        source, adapter = self.spec.source, self.spec.adapter
        rows = {name: slice(box[0].start, box[0].stop) for name, box in self._boxes.items()}
        for name in source.tensors:
            if len(shard := local(parameters[name])):
                shard.copy_(source.read(name, rows[name]))
        for name, whole in starting_values(source, adapter) if adapter else ():
            local(parameters[name]).copy_(whole[rows[name]])

    def _holder_of(self, weight: Tensor) -> Tensor | None:
        """Returns the tensor that collects a weight's gradient, or None if LoRA freezes it."""
        holders = self._gradient_holders()
        return next((holders[name] for name, p in self._parameters.items() if p is weight), None)

    def _gradient_holders(self) -> Mapping[str, Tensor]:
        return self._masters if self._has_own_masters else self._parameters

    def _local_gradient(self, name: str) -> Tensor:
        """Returns zeros for a missing gradient, or AdamW would not apply its momentum."""
        gradient = self._gradient_holders()[name].grad
        return torch.zeros_like(self._masters[name]) if gradient is None else local(gradient)

    def _refresh_from_masters(self) -> None:
        if self._has_own_masters:
            refresh_from_masters(self._parameters, self._masters)

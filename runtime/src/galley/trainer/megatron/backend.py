"""Runs micro-batches through Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from galley.cluster.worker import Worker
from galley.model.causal import CausalModel
from galley.packing.collectives import Group
from galley.plan.parameter_groups import param_groups
from galley.recipe.schema import Trainer
from galley.trainer.backend import Backend, Part, Stream, TrainerSpec
from galley.trainer.megatron.layers import MixerParams, use_platform
from galley.trainer.megatron.model import build_stages, transformer_config
from galley.trainer.megatron.optimizer import ShardedOptimizer
from galley.trainer.megatron.weights import StageWeights
from galley.trainer.microbatch import Microbatch, MicrobatchResult
from galley.trainer.shard import Groups, Shard
from galley.weights.state_files import MOMENTS, WEIGHT, SavedState, own_rows


def _init_process_groups(layout: Trainer) -> Groups:
    if not parallel_state.model_parallel_is_initialized():  # a worker's trainers share one layout
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            layout.vpp if layout.vpp > 1 else None,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # layers need a seed, though unused

    def if_divided(group: Any) -> Group:
        return group if group.size() > 1 else None

    context = if_divided(parallel_state.get_context_parallel_group())
    both = if_divided(parallel_state.get_tensor_and_context_parallel_group())
    vocabulary = if_divided(parallel_state.get_tensor_model_parallel_group())
    return Groups(context, vocabulary, both if layout.sequence_parallel else context)


class MegatronBackend(Backend):
    def __init__(self, spec: TrainerSpec, worker: Worker) -> None:
        super().__init__(spec, worker)
        source = spec.source
        self._groups = _init_process_groups(spec.settings)
        self._rotary = CausalModel(source, worker.platform, self.dtype).rotary_embedding(
            worker.device
        )
        self._config = transformer_config(source, spec.settings, self.dtype)
        self._stages = build_stages(source, self._config, worker.device)
        for stage in self._stages:
            use_platform(stage, worker.platform)
        self._weights = StageWeights(source, self._stages, worker.device)
        self._optimizer = (
            None
            if spec.optimizer is None
            else ShardedOptimizer(
                self._stages,
                self._weights.bindings,
                spec.optimizer,
                param_groups(spec.optimizer, source.tensors),
            )
        )
        self._read_weights(source.read)

    def data_rank(self) -> int:
        return int(parallel_state.get_data_parallel_rank())

    def compute(self, microbatches: list[Microbatch]) -> list[MicrobatchResult]:
        shards = [Shard(microbatch, self.worker, self._groups) for microbatch in microbatches]
        trains = microbatches[0].loss is not None
        with torch.set_grad_enabled(trains):
            get_forward_backward_func()(
                forward_step_func=self._forward,
                data_iterator=[iter(shards) for _ in self._stages],
                model=self._optimizer.chunks if self._optimizer else self._stages,
                num_microbatches=len(shards),
                seq_length=len(microbatches[0].batch.tokens),  # only interleaving reads it
                micro_batch_size=1,
                forward_only=not trains,
            )
        return [result for shard in shards for result in shard.results()]

    def _forward(
        self, shards: Iterator[Shard], stage: Any
    ) -> tuple[Tensor, Callable[[Tensor], Any]]:
        shard = next(shards)
        like = shard.positions.new_empty(0, dtype=self.dtype)
        cos, sin = self._rotary(like, shard.positions[None])
        params = MixerParams(mixer=shard.mixer, cos=cos[0], sin=sin[0])
        return stage(shard.tokens[None], None, None, packed_seq_params=params), partial(
            self._loss, shard
        )

    def _loss(self, shard: Shard, hidden: Tensor) -> tuple[Tensor, Tensor, None]:
        # The backward pass sums over the parts of a vocabulary; a value head is whole on each rank.
        divided = not self.spec.source.predicts_values
        if self._config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, divided)
        elif divided:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        loss = shard.loss(hidden[:, 0], self._stages[-1].head_weight, self.spec)
        return loss, torch.zeros((), dtype=torch.int, device=loss.device), None

    def step(self, lr: float | None) -> float:
        assert self._optimizer is not None
        return self._optimizer.step(lr)

    def weights(self, *, masters: bool) -> Stream:
        if masters and self._optimizer and self.dtype != torch.float32:
            return self._weights.stream(partial(self._optimizer.whole_state, WEIGHT), torch.float32)
        return self._weights.stream(lambda parameter: parameter, self.dtype)

    def gradients(self) -> Stream:
        assert self._optimizer is not None
        self._optimizer.gather_gradients()
        return self._weights.stream(lambda parameter: parameter.main_grad, torch.float32)

    def tensors(self, part: Part) -> list[Tensor]:
        if part == "weights":
            return [parameter for stage in self._stages for parameter in stage.parameters()]
        if self._optimizer is None:
            return []
        is_gradients = part == "gradients"
        return (
            self._optimizer.gradient_tensors() if is_gradients else self._optimizer.state_tensors()
        )

    def state(self, *, copy: bool) -> tuple[dict[str, Tensor], int]:
        assert self._optimizer is not None
        rank, ranks, shards = self.worker.rank, dist.get_world_size(), {}
        for kind in (WEIGHT, *MOMENTS):
            state = partial(self._optimizer.whole_state, kind)
            for name, whole in self._weights.stream(state, torch.float32):
                shards[f"{kind}/{name}"] = whole[own_rows(len(whole), rank, ranks)].to(
                    "cpu", copy=True
                )
        return shards, self._optimizer.updates

    def _load(self, saved: SavedState) -> None:
        self._read_weights(partial(saved.read, WEIGHT))
        if self._optimizer:
            for kind in MOMENTS:
                for parameter, shard in self._weights.read_shards(partial(saved.read, kind)):
                    self._optimizer.set_state(kind, parameter, shard)
            self._optimizer.set_updates(saved.updates)

    def _read_weights(self, read: Callable[[str, slice], Tensor]) -> None:
        for parameter, shard in self._weights.read_shards(read):
            parameter.detach().copy_(shard)
            if self._optimizer:  # from the shard, since bfloat16 has rounded the parameter
                self._optimizer.set_state(WEIGHT, parameter, shard)

"""Runs micro-batches through Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from galley.cluster.worker import Worker
from galley.model.causal import CausalModel
from galley.plan.parameter_groups import param_groups
from galley.trainer.backend import PARAMETER, Backend, Part
from galley.trainer.megatron.groups import using_layout
from galley.trainer.megatron.layers import MixerParams, use_platform
from galley.trainer.megatron.lora import adapt_stages
from galley.trainer.megatron.model import build_stages, transformer_config
from galley.trainer.megatron.optimizer import ShardedOptimizer
from galley.trainer.megatron.pipeline import known_shapes
from galley.trainer.megatron.weights import Binding, StageWeights, bind, whole_span
from galley.trainer.microbatch import Microbatch, MicrobatchResult
from galley.trainer.shard import Shard
from galley.trainer.spec import TrainerSpec
from galley.weights.adapter_files import starting_values
from galley.weights.blocks import Block, bounding_rows, fill, row_box
from galley.weights.state_files import WEIGHT


class MegatronBackend(Backend):
    def __init__(self, spec: TrainerSpec, worker: Worker) -> None:
        super().__init__(spec, worker)
        source, trained = spec.source, spec.trained
        self._rotary = CausalModel(source, worker.platform, self.dtype).rotary_embedding(
            worker.device
        )
        with using_layout(spec.settings):
            self._data_rank = int(parallel_state.get_data_parallel_rank())
            self._config = transformer_config(source, spec.settings, self.dtype)
            self._stages = build_stages(source, self._config, worker.device)
            bindings = bind(source, self._stages)
            if spec.adapter:
                bindings += adapt_stages(source, spec.adapter, self._stages, bindings)
            self._trained_names = set(trained)
            self._trained = [b for b in bindings if b.fusion.sources[0] in trained]
            self._base = [b for b in bindings if b.fusion.sources[0] not in trained]
            for parameter in _parameters(self._base if spec.optimizer else bindings):
                parameter.requires_grad_(False)
            for stage in self._stages:
                use_platform(stage, worker.platform)
            self._weights = StageWeights(spec.tensors, bindings)
            self._optimizer = None
            if spec.optimizer:
                groups = param_groups(spec.optimizer, trained)
                self._optimizer = ShardedOptimizer(
                    self._stages, self._trained, spec.optimizer, groups
                )
            for name in source.tensors:
                self._read_tensor(name, partial(source.read, name))
            for name, whole in starting_values(source, spec.adapter) if spec.adapter else ():
                self._read_tensor(name, whole.__getitem__)

    def data_rank(self) -> int:
        return self._data_rank

    def compute(self, microbatches: list[Microbatch]) -> list[MicrobatchResult]:
        trains = microbatches[0].loss is not None
        reducing = self._optimizer.overlap.reducing if self._optimizer and trains else nullcontext
        with using_layout(self.spec.settings) as groups, torch.set_grad_enabled(trains), reducing():
            shards = [Shard(microbatch, self.worker, groups) for microbatch in microbatches]
            with known_shapes([len(shard.tokens) for shard in shards], self._config):
                get_forward_backward_func()(
                    forward_step_func=self._forward,
                    data_iterator=[iter(shards) for _ in self._stages],
                    model=self._optimizer.chunks if self._optimizer else self._stages,
                    num_microbatches=len(shards),
                    seq_length=len(microbatches[0].batch.tokens),  # only interleaving reads it
                    micro_batch_size=1,
                    forward_only=not trains,
                )
        return MicrobatchResult.on_host([result for shard in shards for result in shard.results()])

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
        return self._optimizer.step(lr, self.worker.device)

    def blocks(self, kind: str, name: str) -> list[Block]:
        self._wait_for_parameters()  # in float32, even the masters are views of them
        if kind == PARAMETER or self._optimizer is None:
            return self._weights.blocks(name, whole_span)
        return self._weights.blocks(name, partial(self._optimizer.own_span, kind))

    def is_duplicate(self, name: str) -> bool:
        return name in self._weights.duplicates

    def reduce_gradients(self) -> None:
        assert self._optimizer is not None
        self._optimizer.reduce_gradients()

    def tensors(self, part: Part) -> list[Tensor]:
        if part in ("base", "weights"):
            self._wait_for_parameters()
            return _parameters(self._base if part == "base" else self._trained)
        if self._optimizer is None:
            return []
        is_gradients = part == "gradients"
        return (
            self._optimizer.gradient_tensors() if is_gradients else self._optimizer.state_tensors()
        )

    @property
    def updates(self) -> int:
        return self._optimizer.updates if self._optimizer else 0

    def _finish_loading(self, updates: int) -> None:
        if self._optimizer:
            self._optimizer.set_updates(updates)
            self._optimizer.refresh_parameters()

    def _wait_for_parameters(self) -> None:
        """Waits for the gathers that the last update started."""
        if self._optimizer:
            self._optimizer.overlap.wait()

    def _read_tensor(self, name: str, read_rows: Callable[[slice], Tensor]) -> None:
        if not (targets := self.blocks(PARAMETER, name)):
            return
        rows = bounding_rows([box for box, _ in targets])
        source = Block(row_box(self._weights.shapes[name], rows), read_rows(rows))
        # The masters too come from the source, since bfloat16 may round the parameters.
        if self._optimizer and name in self._trained_names:
            targets += self.blocks(WEIGHT, name)
        for target in targets:
            fill(target, [source])


def _parameters(bindings: list[Binding]) -> list[Tensor]:
    return [binding.parameter for binding in bindings]

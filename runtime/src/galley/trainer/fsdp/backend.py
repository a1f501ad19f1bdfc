"""Trains a transformers model: unsharded on one rank, and with FSDP2 in a process group."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from galley.cluster.worker import Worker
from galley.model.causal import CausalModel
from galley.model.joined import join_projections
from galley.packing.collectives import summed
from galley.plan.parameter_groups import param_groups
from galley.trainer.backend import Backend, Part, Stream, TrainerSpec
from galley.trainer.fsdp.optimizer import MasterOptimizer
from galley.trainer.fsdp.precision import lower_precision, refresh_from_masters
from galley.trainer.fsdp.sharding import context_group, gather_whole, local, shard_model
from galley.trainer.microbatch import Microbatch, MicrobatchResult
from galley.trainer.shard import Groups, Shard
from galley.weights.state_files import WEIGHT, SavedState, own_rows


class FsdpBackend(Backend):
    def __init__(self, spec: TrainerSpec, worker: Worker) -> None:
        super().__init__(spec, worker)
        settings, source = spec.settings, spec.source
        self._world = dist.group.WORLD if worker.distributed else None
        self._ranks = self._world.size() if self._world else 1
        context = context_group(settings.cp)
        self._groups = Groups(context=context, routed_tokens=context)
        self._rows = {name: tensor.shape[0] for name, tensor in source.tensors.items()}

        self.model = CausalModel(source, worker.platform, self.dtype)
        if settings.recompute:
            self.model.recompute_layers()
        if self._world:
            if spec.optimizer is None:
                self.model.cast_parameters(self.dtype)
            shard_model(self.model, worker.device, self.dtype, settings.offload_params)
        self.model.materialize(worker.device, parameters_on_host=settings.offload_params)
        self._has_own_masters = not self._world and self.dtype != torch.float32
        if not (self._world or self._has_own_masters):
            join_projections(self.model, worker.platform)
        self._parameters = dict(self.model.named_parameters())
        self._masters = {name: local(parameter) for name, parameter in self._parameters.items()}
        for name, master in self._masters.items():
            if len(master):
                master.copy_(
                    source.read(name, own_rows(self._rows[name], worker.rank, self._ranks))
                )
        if self._has_own_masters:
            self._masters = lower_precision(
                self.model, worker.platform, self.dtype, spec.optimizer is not None
            )
        self._optimizer = (
            None
            if spec.optimizer is None
            else MasterOptimizer(
                self._masters, spec.optimizer, param_groups(spec.optimizer, source.tensors)
            )
        )

    def data_rank(self) -> int:
        return self.worker.rank // self.spec.settings.cp

    def compute(self, microbatches: list[Microbatch]) -> list[MicrobatchResult]:
        results = []
        for microbatch in microbatches:
            shard = Shard(microbatch, self.worker, self._groups)
            with torch.set_grad_enabled(microbatch.loss is not None):
                hidden = self.model(shard.tokens, shard.positions, shard.mixer)
                loss = shard.loss(hidden, self.model.head_weight, self.spec)
                if microbatch.loss is not None:
                    torch.autograd.backward(loss)
            results += shard.results()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # or a forward-only pass leaves the root gathered and stale
        return results

    def step(self, lr: float | None) -> float:
        assert self._optimizer is not None
        gradients = self._local_gradients()
        norm = torch.nn.utils.get_total_norm(gradients.values()).to(self.worker.device)
        norm = summed(norm.square(), self._world).sqrt()
        if lr is not None and norm.isfinite():
            self._optimizer.step(gradients, norm.item(), lr)
        for tensor in (*self._parameters.values(), *self._masters.values()):
            tensor.grad = None
        self._refresh_from_masters()
        return norm.item()

    def weights(self, *, masters: bool) -> Stream:
        for name, master in self._masters.items():
            yield name, self._gather(name, master if masters else master.to(self.dtype))

    def gradients(self) -> Stream:
        return ((name, self._gather(name, grad)) for name, grad in self._local_gradients().items())

    def tensors(self, part: Part) -> list[Tensor]:
        if self.spec.settings.offload_params:  # everything is on the host already
            return []
        if part == "weights":
            return [local(parameter) for parameter in self._parameters.values()]
        if part == "gradients":
            return [local(t.grad) for t in self._gradient_holders().values() if t.grad is not None]
        if self._optimizer is None:
            return []
        masters = self._masters.values() if self._has_own_masters else ()
        return [*self._optimizer.moments().values(), *masters]

    def state(self, *, copy: bool) -> tuple[dict[str, Tensor], int]:
        assert self._optimizer is not None
        shards = {key: shard.to("cpu", copy=copy) for key, shard in self._state().items()}
        return shards, self._optimizer.updates

    def _load(self, saved: SavedState) -> None:
        for key, shard in self._state().items():
            kind, _, name = key.partition("/")
            shard.copy_(
                saved.read(kind, name, own_rows(self._rows[name], self.worker.rank, self._ranks))
            )
        if self._optimizer:
            self._optimizer.updates = saved.updates
        self._refresh_from_masters()

    def _gradient_holders(self) -> dict[str, Tensor]:
        return self._masters if self._has_own_masters else dict(self._parameters)

    def _local_gradients(self) -> dict[str, Tensor]:
        """Returns zeros for a missing gradient, or AdamW would not apply its momentum."""
        return {
            name: torch.zeros_like(self._masters[name])
            if holder.grad is None
            else local(holder.grad)
            for name, holder in self._gradient_holders().items()
        }

    def _gather(self, name: str, shard: Tensor) -> Tensor:
        return gather_whole(shard.to(self.worker.device), self._rows[name], self._world)

    def _refresh_from_masters(self) -> None:
        if self._has_own_masters:
            refresh_from_masters(self.model, self._masters)

    def _state(self) -> dict[str, Tensor]:
        weights = {f"{WEIGHT}/{name}": master for name, master in self._masters.items()}
        return weights | (self._optimizer.moments() if self._optimizer else {})

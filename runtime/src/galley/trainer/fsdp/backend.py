"""Trains a transformers model."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from galley.cluster.group import Worker
from galley.model.causal import CausalModel
from galley.packing.batch import PackedBatch
from galley.packing.log_probs import token_log_probs
from galley.packing.mixer import PackedMixer
from galley.packing.routing import RoutingMonitor
from galley.trainer.backend import Backend, Microbatch, MicrobatchResult, TrainerSpec
from galley.trainer.fsdp.optimizer import MasterOptimizer
from galley.trainer.fsdp.precision import lower_precision, refresh_from_masters
from galley.trainer.loss import Scores

STATE_FILE = "rank-00000.safetensors"


class FsdpBackend(Backend):
    def __init__(self, spec: TrainerSpec, worker: Worker) -> None:
        super().__init__(spec, worker)
        self.model = CausalModel(spec.source, worker.platform)
        if spec.settings.recompute:
            self.model.recompute_layers()
        self.model.materialize(worker.device)
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                parameter.copy_(spec.source.read(name))
        self._masters = lower_precision(self.model, self.dtype, spec.optimizer is not None)
        self._optimizer = MasterOptimizer(self._masters, spec.optimizer) if spec.optimizer else None

    def compute(self, microbatches: list[Microbatch]) -> list[MicrobatchResult]:
        results = []
        for microbatch in microbatches:
            batch = microbatch.batch.to(self.worker.device)
            routing = RoutingMonitor(batch, microbatch.router_loss_scale)
            with torch.set_grad_enabled(microbatch.loss is not None):
                loss, result = microbatch.evaluate(self._score(batch, routing))
                if loss is not None:
                    torch.autograd.backward(loss)
            results += [result, MicrobatchResult.of_routing(routing)]
        return results

    def _score(self, batch: PackedBatch, routing: RoutingMonitor) -> Scores:
        mixer = PackedMixer(self.worker.platform, batch.segments, routing)
        hidden = self.model(batch.tokens, batch.segments.positions, mixer)
        log_probs, entropy = token_log_probs(
            hidden.index_select(0, batch.sources),
            self.model.head_weight,
            batch.targets,
            batch.support,
            self.spec.temperature,
        )
        return Scores(log_probs, entropy, batch.target_counts)

    def step(self, lr: float) -> float:
        assert self._optimizer is not None
        norm = self._optimizer.step(lr)
        refresh_from_masters(self.model, self._masters)
        return norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, master.detach()) for name, master in self._masters.items())

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        for name, master in self._masters.items():
            yield name, torch.zeros_like(master) if master.grad is None else master.grad

    def save(self, folder: Path) -> None:
        assert self._optimizer is not None
        save_file(self._state(), folder / STATE_FILE, {"updates": str(self._optimizer.updates)})

    def load(self, folder: Path) -> None:
        for key, tensor in self._state().items():
            with safe_open(folder / STATE_FILE, "pt") as file:
                tensor.copy_(file.get_tensor(key))
                updates = int(file.metadata()["updates"])
        if self._optimizer:
            self._optimizer.updates = updates
        refresh_from_masters(self.model, self._masters)

    def _state(self) -> dict[str, Tensor]:
        weights = {f"weight/{name}": master.detach() for name, master in self._masters.items()}
        return weights | (self._optimizer.moments() if self._optimizer else {})

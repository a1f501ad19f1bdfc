"""Defines the part of a trainer that runs on each rank."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from galley.cluster.worker import Worker
from galley.trainer.microbatch import Microbatch, MicrobatchResult
from galley.trainer.offloading import Offloader
from galley.trainer.spec import TrainerSpec
from galley.weights.adapter_files import merged
from galley.weights.export import export_adapter, export_trained
from galley.weights.state_files import SavedState, save_state

Part = Literal["base", "weights", "gradients", "optimizer"]
"""`weights` are those that train, or all of a frozen model's. `base` is the rest, under LoRA."""
PARTS: tuple[Part, ...] = get_args(Part)
Stream = Iterator[tuple[str, Tensor]]
"""Yields whole tensors under the model's names. Every rank gets each, and must read to the end."""


class Backend(ABC):
    """Holds one rank's part of a model. `Trainer` onloads what a method needs before calling it."""

    _writing: Future[None]

    def __init__(self, spec: TrainerSpec, worker: Worker) -> None:
        self.spec, self.worker = spec, worker
        self.dtype = worker.platform.compute_dtype(spec.settings.dtype)
        self._offloaders = {
            part: Offloader(frozen=spec.optimizer is None or part == "base") for part in PARTS
        }
        self._starting_weights: list[Tensor] = []

    @abstractmethod
    def data_rank(self) -> int:
        """Returns the data-parallel rank. Ranks that share it get the same micro-batches."""

    @abstractmethod
    def compute(self, microbatches: list[Microbatch]) -> list[MicrobatchResult]:
        """Scores each micro-batch, and adds the gradient of its loss if it has one."""

    @abstractmethod
    def step(self, lr: float | None) -> float:
        """Clips the gradient, updates the weights, clears it, and returns its norm before clipping.

        If `lr` is None or the norm is not finite, it only clears the gradient.
        """

    @abstractmethod
    def gather(self, names: Collection[str], *, masters: bool) -> Stream:
        """Yields these tensors: their float32 masters, or else as the model computes with them."""

    @abstractmethod
    def gradients(self) -> Stream:
        """Yields the reduced gradients. Nothing may be accumulated again before `step`."""

    @abstractmethod
    def tensors(self, part: Part) -> list[Tensor]:
        """Returns the tensors that offloading `part` moves on this rank."""

    @abstractmethod
    def state(self, *, copy: bool) -> tuple[dict[str, Tensor], int]:
        """Returns this rank's checkpoint shards on the host, and the count of updates.

        Without `copy`, they may share memory with tensors that training changes.
        """

    @abstractmethod
    def _load(self, saved: SavedState) -> None: ...

    def weights(self, *, masters: bool) -> Stream:
        """Yields the tensors that train."""
        return self.gather(self.spec.trained, masters=masters)

    def merged_weights(self) -> Stream:
        """Yields all the model's tensors in the compute dtype, with any adapter merged in."""
        adapted = self.spec.adapter.weights if self.spec.adapter else {}
        for name, tensor in self.gather(self.spec.source.tensors, masters=False):
            if weight := adapted.get(name):
                factors = dict(self.gather(weight.factors, masters=False))
                tensor = merged(weight, tensor, factors).to(self.dtype)
            yield name, tensor

    def snapshot_adapter(self) -> None:
        self._starting_weights = [
            weight.detach().to("cpu", copy=True) for weight in self.tensors("weights")
        ]

    @torch.no_grad()
    def compute_as_started(self, microbatches: list[Microbatch]) -> list[MicrobatchResult]:
        """Scores with the adapter that `snapshot_adapter` saw. A new one is off: B is zero."""
        weights = self.tensors("weights")
        present = [weight.clone() for weight in weights]
        try:
            _copy(weights, self._starting_weights)
            return self.compute(microbatches)
        finally:
            _copy(weights, present)

    def load(self, folder: Path) -> None:
        self._load(SavedState(folder, self.spec.trained))
        if self.spec.optimizer is None:
            self._offloaders["weights"].drop_host_copy()

    def save(self, folder: Path, background: bool) -> None:
        """Writes this rank's checkpoint file. With `background`, a thread writes a copy."""
        shards, updates = self.state(copy=background)
        ranks = dist.get_world_size() if self.worker.distributed else 1
        writing: Future[None] = Future()
        self._writing = writing

        def write() -> None:
            try:
                save_state(folder, shards, self.worker.rank, ranks, updates)
                writing.set_result(None)
            except BaseException as error:
                writing.set_exception(error)

        if background:  # an executor's threads would keep Ctrl-C waiting
            Thread(target=write, daemon=True).start()
        else:
            write()

    def is_writing(self) -> bool:
        return not self._writing.done()

    def finish_writing(self) -> None:
        self._writing.result()

    def offload(self, parts: Sequence[Part], has_gradient: bool) -> None:
        if self.spec.settings.offload_params:  # everything is on the host already
            parts = ()
        for part in parts:
            self._offloaders[part].offload(
                self.tensors(part), keep=has_gradient or part != "gradients"
            )
        self.worker.platform.release_memory()

    def onload(self, parts: Sequence[Part]) -> None:
        for part in parts:
            self._offloaders[part].onload()

    def export(self, folder: Path, dtype: torch.dtype | None) -> None:
        stream = self.weights(masters=True)
        if self.worker.rank == 0:
            export_trained(self.spec.source, self.spec.adapter, stream, folder, dtype)
        deque(stream, maxlen=0)

    def export_adapter(self, folder: Path, base_model: Mapping[str, str | None]) -> None:
        assert self.spec.adapter is not None
        if factors := self.collect(gradients=False):
            export_adapter(self.spec.source, self.spec.adapter, factors, folder, base_model)

    def collect(self, gradients: bool) -> dict[str, Tensor]:
        stream = self.gradients() if gradients else self.weights(masters=True)
        return {name: t.to("cpu", copy=True) for name, t in stream if self.worker.rank == 0}


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)

"""Defines the part of a trainer that runs on each rank."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import filterfalse, product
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
from galley.weights.blocks import Block, Boxes, fill, join_blocks, join_boxes, whole_boxes
from galley.weights.exchange import Exchange, among_ranks
from galley.weights.export import export_adapter, export_trained
from galley.weights.state_files import MOMENTS, WEIGHT, SavedState, save_state, stored_key

Part = Literal["base", "weights", "gradients", "optimizer"]
"""`weights` are those that train, or all of a frozen model's. `base` is the rest, under LoRA."""
PARTS: tuple[Part, ...] = get_args(Part)
PARAMETER, GRADIENT = "parameter", "gradient"
"""A tensor has these kinds of values, besides its float32 master `WEIGHT` and Adam's `MOMENTS`."""


class Backend(ABC):
    """Holds one rank's part of a model. `Trainer` onloads what a method needs before calling it."""

    _writing: Future[None]

    def __init__(self, spec: TrainerSpec, worker: Worker) -> None:
        self.spec, self.worker = spec, worker
        self.dtype = worker.platform.compute_dtype(spec.settings.dtype)
        self._ranks = dist.get_world_size() if worker.distributed else 1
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
    def blocks(self, kind: str, name: str) -> list[Block]:
        """Returns views of what this rank holds of one kind of a tensor's values."""

    def is_duplicate(self, name: str) -> bool:
        """Returns True if other ranks hold the same optimizer state of this tensor, and save it."""
        return False

    def reduce_gradients(self) -> None:  # noqa: B027 - FSDP2 has done it by the end of a pass
        """Completes the sum of the ranks' gradients. Nothing may be added before `step`."""

    @abstractmethod
    def tensors(self, part: Part) -> list[Tensor]:
        """Returns the tensors that offloading `part` moves on this rank."""

    @property
    @abstractmethod
    def updates(self) -> int:
        """The number of updates that the optimizer has made."""

    @abstractmethod
    def _finish_loading(self, updates: int) -> None:
        """Sets the count of updates, and makes the parameters follow the master weights."""

    def boxes(self, kind: str, names: Iterable[str]) -> Boxes:
        """Returns which parts of these tensors this rank holds."""
        held = {name: join_boxes(box for box, _ in self.blocks(kind, name)) for name in names}
        return {name: boxes for name, boxes in held.items() if boxes}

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

    def load(self, saved: SavedState) -> dict[str, str]:
        """Reads this rank's share of a checkpoint, and returns the digests of some of its files."""
        kinds = (WEIGHT, *MOMENTS) if self.spec.optimizer else (WEIGHT,)
        own = filterfalse(self.is_duplicate, self.spec.trained)
        targets = {key: self.blocks(*key) for key in product(kinds, own)}
        digests = saved.load(targets, self.worker.rank, self._ranks)
        self._fill_duplicates(kinds)
        self._finish_loading(saved.updates)
        if self.spec.optimizer is None:
            self._offloaders["weights"].drop_host_copy()
        return digests

    def save(self, folder: Path, background: bool) -> None:
        """Writes this rank's checkpoint file. With `background`, a thread writes a copy."""
        tensors, updates = dict(self._state_on_host(copy=background)), self.updates
        writing: Future[None] = Future()
        self._writing = writing

        def write() -> None:
            try:
                save_state(folder, tensors, self.worker.rank, self._ranks, updates)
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
        stream = self._gather_on_first_rank(WEIGHT)
        if self.worker.rank == 0:
            export_trained(self.spec.source, self.spec.adapter, stream, folder, dtype)
        deque(stream, maxlen=0)

    def export_adapter(self, folder: Path, base_model: Mapping[str, str | None]) -> None:
        assert self.spec.adapter is not None
        if factors := self.collect(WEIGHT):
            export_adapter(self.spec.source, self.spec.adapter, factors, folder, base_model)

    def collect(self, kind: str) -> dict[str, Tensor]:
        """Returns the whole master weights or gradients on the first rank, and none on others."""
        if kind == GRADIENT:
            self.reduce_gradients()
        return {name: block.values for name, block in self._gather_on_first_rank(kind)}

    def _gather_on_first_rank(self, kind: str) -> Iterator[tuple[str, Block]]:
        """Yields the tensors that train, whole and on the host. Every rank must read to the end."""
        exchange = self._state_exchange({} if self.worker.rank else whole_boxes(self.spec.trained))
        return exchange.assemble(partial(self.blocks, kind), torch.device("cpu"))

    def _fill_duplicates(self, kinds: Sequence[str]) -> None:
        """Takes the duplicates' state from the ranks that have read it, so none is read twice."""
        duplicates = filter(self.is_duplicate, self.spec.trained)
        exchange = self._state_exchange(self.boxes(WEIGHT, duplicates))
        for kind in kinds:
            for bucket in exchange.run(partial(self.blocks, kind)):
                for name, block in exchange.unpack(bucket):
                    for target in self.blocks(kind, name):
                        fill(target, [block])

    def _state_exchange(self, wanted: Boxes) -> Exchange:
        """Agrees on an exchange of masters, moments or gradients, which are all divided alike."""
        held = self.boxes(WEIGHT, filterfalse(self.is_duplicate, self.spec.trained))
        return among_ranks(self.worker, held, wanted, torch.float32, side_by_side=False)

    def _state_on_host(self, *, copy: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields this rank's part of a checkpoint. Without `copy`, training may change it."""
        for kind, (name, spec) in product((WEIGHT, *MOMENTS), self.spec.trained.items()):
            blocks = [] if self.is_duplicate(name) else self.blocks(kind, name)
            on_host = (Block(box, values.to("cpu", copy=copy)) for box, values in blocks)
            for box, values in join_blocks(on_host):
                yield stored_key(kind, name, box, spec.shape), values.contiguous()


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)

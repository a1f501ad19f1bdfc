"""Defines Trainer, the driver's handle on a model that is spread over the ranks."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from galley.activities import Activities
from galley.cluster.group import RemoteObject, WorkerGroup
from galley.cluster.worker import Worker
from galley.errors import RunError
from galley.packing.batch import PackedBatch, Sample, pack, pad
from galley.packing.microbatches import plan_microbatches
from galley.packing.tree import PrefixTree
from galley.plan.dimensions import Dimensions
from galley.trainer.backend import GRADIENT, PARTS, Backend, Part
from galley.trainer.batch_result import BatchResult
from galley.trainer.flops import FlopCounter, training_flops
from galley.trainer.loss import Loss
from galley.trainer.microbatch import Microbatch, MicrobatchResult
from galley.trainer.spec import TrainerSpec
from galley.weights.state_files import WEIGHT, SavedState

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_SKIPS = 4


def _make_backend(spec: TrainerSpec, worker: Worker) -> Backend:
    if spec.settings.backend == "megatron":
        worker.platform.prepare_megatron(spec.settings)
        from galley.trainer.megatron.backend import MegatronBackend

        return MegatronBackend(spec, worker)
    from galley.trainer.fsdp.backend import FsdpBackend

    return FsdpBackend(spec, worker)


class Trainer:
    def __init__(self, workers: WorkerGroup, role: str, spec: TrainerSpec) -> None:
        self.role, self.spec, self.activities = role, spec, Activities()
        self.dtype = workers.platform.compute_dtype(spec.settings.dtype)
        self._ranks = RemoteObject(workers, role, partial(_make_backend, spec))
        self._data_ranks = self._ranks.call(Backend.data_rank)
        self._dimensions = Dimensions.of(spec.source.family, spec.source.text_config)
        self._flop_counter, self._has_gradient = FlopCounter(), False
        self._loss_is_finite, self._consecutive_skips = True, 0
        self._has_partial_gradient = False
        self._offloaded: set[Part] = set()
        if spec.adapter:
            self._ranks.call(Backend.snapshot_adapter)
        self._offload_optimizer()

    def score(
        self, samples: Sequence[Sample], *, as_started: bool = False, whole_vocabulary: bool = False
    ) -> BatchResult:
        """Returns the model's outputs. `as_started` uses the adapter that training started from."""
        with self.activities.doing("score"):
            self.onload("base", "weights")
            compute = Backend.compute_as_started if as_started else Backend.compute
            tree = self._tree(samples, replays=not as_started)
            return self._compute(tree, None, compute, whole_vocabulary)

    def accumulate(self, samples: Sequence[Sample], loss: Loss) -> BatchResult:
        """Adds the gradient of `loss`, and returns the outputs of its forward pass."""
        self._discard_partial_gradient()
        with self._flop_counter.timing(), self.activities.doing("update"):
            self.onload("base", "weights", "gradients")
            self._has_partial_gradient = True
            result = self._compute(tree := self._tree(samples), loss)
            self._has_partial_gradient = False
        head_rows = 1 if self.spec.source.predicts_values else self._dimensions.vocabulary
        flops = training_flops(
            self._dimensions, tree, head_rows, has_adapter=bool(self.spec.adapter)
        )
        self._flop_counter.flops += flops
        self._has_gradient = True
        self._loss_is_finite &= math.isfinite(result.sums.get("loss", 0.0))
        return result

    def step(self, lr: float) -> float:
        """Updates the weights and returns the gradient's norm. No gradient counts as zero.

        If the loss or the gradient is not finite, every rank skips the update, and this is NaN.
        """
        self._discard_partial_gradient()
        with self._flop_counter.timing(), self.activities.doing("update"):
            self.onload(*PARTS)
            norm = self._ranks.call(Backend.step, lr if self._loss_is_finite else None)[0]
            self._has_gradient = False
            self._offload_optimizer()
        was_applied, self._loss_is_finite = self._loss_is_finite and math.isfinite(norm), True
        self._consecutive_skips = 0 if was_applied else self._consecutive_skips + 1
        if was_applied:
            return norm
        if self._consecutive_skips > MAX_CONSECUTIVE_SKIPS:
            raise RunError(
                f"The {self.role}'s loss or gradient was not finite in {self._consecutive_skips} "
                "updates in a row. None was applied. A lower learning rate may help."
            )
        logger.warning(
            "The %s's loss or gradient is not finite, so this update is skipped.", self.role
        )
        return math.nan

    def take_flops(self) -> FlopCounter:
        """Returns the FLOPs and seconds since the last call, and resets them."""
        counter, self._flop_counter = self._flop_counter, FlopCounter()
        return counter

    def offload(self, *parts: Part) -> None:
        """Frees the device memory of these parts until a call needs them again."""
        if to_offload := [part for part in parts if part not in self._offloaded]:
            self._ranks.call(Backend.offload, to_offload, self._has_gradient)
            self._offloaded.update(to_offload)

    def onload(self, *parts: Part) -> None:
        if to_onload := [part for part in parts if part in self._offloaded]:
            self._ranks.call(Backend.onload, to_onload)
            self._offloaded.difference_update(to_onload)

    def weights(self) -> dict[str, Tensor]:
        """Returns a copy of the trained weights on the driver, which suits only small models."""
        self.onload(*PARTS)
        return self._ranks.call(Backend.collect, WEIGHT)[0]

    def gradients(self) -> dict[str, Tensor]:
        self.onload(*PARTS)
        return self._ranks.call(Backend.collect, GRADIENT)[0]

    def save(self, folder: Path, *, background: bool) -> None:
        """Starts writing a checkpoint. `finish_writing` waits for it, and raises if it failed."""
        folder.mkdir()
        with self.activities.doing("save"):
            self._onload_masters()
            self._ranks.call(Backend.save, folder.resolve(), background)
            self._offload_optimizer()

    @property
    def is_writing(self) -> bool:
        return any(self._ranks.call(Backend.is_writing))

    def finish_writing(self) -> None:
        """Waits until every rank has written its file of the last checkpoint."""
        with self.activities.doing("save"):
            self._ranks.call(Backend.finish_writing)

    def load(self, folder: Path) -> dict[str, str]:
        """Loads a checkpoint of any layout, and returns the SHA-256 of each of its files."""
        saved = SavedState(folder.resolve(), self.spec.trained)
        self.onload(*PARTS)
        shares = self._ranks.call(Backend.load, saved)
        self._offload_optimizer()
        return {name: digest for share in shares for name, digest in share.items()}

    def export(self, folder: Path, dtype: torch.dtype | None) -> None:
        self._onload_masters()
        self._ranks.call(Backend.export, folder.resolve(), dtype)

    def export_adapter(self, folder: Path, base_model: Mapping[str, str | None]) -> None:
        self._onload_masters()
        self._ranks.call(Backend.export_adapter, folder.resolve(), base_model)

    def _discard_partial_gradient(self) -> None:
        """Clears the gradient if the last `accumulate` raised after only some micro-batches."""
        if self._has_partial_gradient:
            self.onload(*PARTS)
            self._ranks.call(Backend.step, None)
            self._has_partial_gradient, self._loss_is_finite = False, True
            logger.warning("The last accumulate failed, so the %s's gradient is reset.", self.role)

    def _onload_masters(self) -> None:
        """Brings the master weights and the moments to the device, in the gradients' room."""
        self.offload("gradients")
        self.onload("weights", "optimizer")

    def _offload_optimizer(self) -> None:
        if self.spec.settings.offload_optimizer:
            self.offload("optimizer")

    def _tree(self, samples: Sequence[Sample], *, replays: bool = True) -> PrefixTree:
        if not (replays and self.spec.settings.routing_replay):
            samples = [s if s.routes is None else replace(s, routes=None) for s in samples]
        return PrefixTree.of(samples, self.spec.settings.tokens_per_microbatch)

    def _compute(
        self,
        tree: PrefixTree,
        loss: Loss | None,
        compute: Callable[[Backend, list[Microbatch]], list[MicrobatchResult]] = Backend.compute,
        whole_vocabulary: bool = False,
    ) -> BatchResult:
        if not tree.samples:
            return BatchResult.gather([], 0)
        settings = self.spec.settings
        layers = self.spec.source.text_config["num_hidden_layers"]
        router_scale = self.spec.router_aux_loss_coef / (len(tree.samples) * layers)
        plan = plan_microbatches(
            tree,
            settings.tokens_per_microbatch,
            packing=settings.packing,
            unit=loss.unit if loss else 1,
            ranks=max(self._data_ranks) + 1,
            stages=settings.pp,
            count_multiple=settings.microbatch_count_multiple,
        )
        shares = []
        for parts in plan:
            batches = [self._batch(tree, part) for part in parts]
            if settings.vpp > 1:  # the interleaved schedule needs equal lengths; PP2 swaps them
                longest = max(len(batch.tokens) for batch in batches)
                batches = [batch.extended(longest) for batch in batches]
            shares.append(
                [
                    Microbatch(
                        part, batch, loss and loss.select(part), router_scale, whole_vocabulary
                    )
                    for part, batch in zip(parts, batches, strict=True)
                ]
            )
        by_rank = {rank: shares[data_rank] for rank, data_rank in enumerate(self._data_ranks)}
        results = self._ranks.workers.pool.wait(self._ranks.scatter(compute, by_rank))
        tokens = sum(microbatch.batch.computed_tokens for share in shares for microbatch in share)
        return BatchResult.gather(chain.from_iterable(results), tokens)

    def _batch(self, tree: PrefixTree, part: list[int]) -> PackedBatch:
        settings = self.spec.settings
        if settings.packing:
            return pack(tree.select(part), settings.row_multiple)
        return pad([tree.samples[index] for index in part], settings.row_multiple)

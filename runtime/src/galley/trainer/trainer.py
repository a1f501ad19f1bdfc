"""The Trainer that algorithms call: samples in, one result a sample out, whatever the backend."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.cluster.worker import Worker
from galley.errors import RunError
from galley.packing.batch import Sample, pack, pad
from galley.packing.microbatches import plan_microbatches
from galley.plan.dimensions import Dimensions
from galley.trainer.backend import PARTS, Backend, Part, TrainerSpec
from galley.trainer.batch_result import BatchResult
from galley.trainer.flops import FlopCounter, training_flops
from galley.trainer.loss import Loss
from galley.trainer.microbatch import Microbatch

logger = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 4


def _make_backend(spec: TrainerSpec, worker: Worker) -> Backend:
    if spec.settings.backend == "megatron":
        worker.platform.prepare_megatron(spec.settings)
        from galley.trainer.megatron.backend import MegatronBackend

        return MegatronBackend(spec, worker)
    from galley.trainer.fsdp.backend import FsdpBackend

    return FsdpBackend(spec, worker)


class Trainer:
    def __init__(self, workers: WorkerGroup, role: str, spec: TrainerSpec) -> None:
        self.role, self.spec = role, spec
        self.dtype = workers.platform.compute_dtype(spec.settings.dtype)
        self._ranks = RemoteObject(workers, role, partial(_make_backend, spec))
        self._data_ranks = self._ranks.call(Backend.data_rank)
        self._dimensions = Dimensions.of(spec.source.family, spec.source.text_config)
        self._effort, self._has_gradient = FlopCounter(), False
        self._loss_is_finite, self._skipped_in_a_row = True, 0
        self._offloaded: set[Part] = set()
        self._rest()

    def score(self, samples: Sequence[Sample]) -> BatchResult:
        self.onload("weights")
        return self._compute(samples, None)

    def accumulate(self, samples: Sequence[Sample], loss: Loss) -> BatchResult:
        """Adds the gradient of `loss`, and returns the scores that the pass gave anyway."""
        with self._effort.timing():
            self.onload("weights", "gradients")
            outcome = self._compute(samples, loss)
        head_rows = 1 if self.spec.source.predicts_values else self._dimensions.vocabulary
        self._effort.flops += training_flops(self._dimensions, samples, head_rows)
        self._has_gradient = True
        self._loss_is_finite &= math.isfinite(outcome.sums.get("loss", 0.0))
        return outcome

    def step(self, lr: float) -> float:
        """Updates the weights and returns the gradient's norm. No gradient counts as zero.

        If the loss or the gradient is not finite, every rank skips the update, and this is NaN.
        """
        with self._effort.timing():
            self.onload(*PARTS)
            norm = self._ranks.call(Backend.step, lr if self._loss_is_finite else None)[0]
            self._has_gradient = False
            self._rest()
        was_applied, self._loss_is_finite = self._loss_is_finite and math.isfinite(norm), True
        self._skipped_in_a_row = 0 if was_applied else self._skipped_in_a_row + 1
        if was_applied:
            return norm
        if self._skipped_in_a_row > MOST_SKIPPED_IN_A_ROW:
            raise RunError(
                f"The {self.role}'s loss or gradient was not finite in {self._skipped_in_a_row} "
                "updates in a row. None was applied. A lower learning rate may help."
            )
        logger.warning(
            "The %s's loss or gradient is not finite, so this update is skipped.", self.role
        )
        return math.nan

    def take_flops(self) -> FlopCounter:
        """Of the updates since it was last taken."""
        effort, self._effort = self._effort, FlopCounter()
        return effort

    def offload(self, *parts: Part) -> None:
        """Frees the devices of these parts until something needs them."""
        if leaving := [part for part in parts if part not in self._offloaded]:
            self._ranks.call(Backend.offload, leaving, self._has_gradient)
            self._offloaded.update(leaving)

    def onload(self, *parts: Part) -> None:
        if returning := [part for part in parts if part in self._offloaded]:
            self._ranks.call(Backend.onload, returning)
            self._offloaded.difference_update(returning)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the whole model, for checking small ones."""
        self.onload(*PARTS)
        return self._ranks.call(Backend.collect, False)[0]

    def gradients(self) -> dict[str, Tensor]:
        self.onload(*PARTS)
        return self._ranks.call(Backend.collect, True)[0]

    def save(self, folder: Path, *, background: bool) -> None:
        """`finish_writing` tells whether it worked."""
        folder.mkdir()
        self._make_room_to_gather()
        self._ranks.call(Backend.save, folder.resolve(), background)
        self._rest()

    @property
    def is_writing(self) -> bool:
        return any(self._ranks.call(Backend.is_writing))

    def finish_writing(self) -> None:
        """Waits for each rank's file of the last save."""
        self._ranks.call(Backend.finish_writing)

    def load(self, folder: Path) -> None:
        self.onload(*PARTS)
        self._ranks.call(Backend.load, folder.resolve())
        self._rest()

    def export(self, folder: Path, dtype: torch.dtype | None) -> None:
        self._make_room_to_gather()
        self._ranks.call(Backend.export, folder.resolve(), dtype)

    def _make_room_to_gather(self) -> None:
        """Frees the gradients' buffers, since whole float32 tensors are about to be assembled."""
        self.offload("gradients")
        self.onload("weights", "optimizer")

    def _rest(self) -> None:
        if self.spec.settings.offload_optimizer:
            self.offload("optimizer")

    def _compute(self, samples: Sequence[Sample], loss: Loss | None) -> BatchResult:
        if not samples:
            return BatchResult.gather([])
        settings = self.spec.settings
        build = partial(pack if settings.packing else pad, multiple=settings.row_multiple)
        layers = self.spec.source.text_config["num_hidden_layers"]
        router_scale = self.spec.router_aux_loss_coef / (len(samples) * layers)
        plan = plan_microbatches(
            samples,
            settings.tokens_per_microbatch,
            packing=settings.packing,
            unit=loss.unit if loss else 1,
            ranks=max(self._data_ranks) + 1,
            least_count=settings.pp,  # or stages would wait for each other in turn
            # The interleaved schedule takes micro-batches a pipeline's length at a time.
            count_multiple=settings.pp if settings.vpp > 1 else 1,
        )
        shares = []
        for parts in plan:
            batches = [build([samples[index] for index in part]) for part in parts]
            if settings.vpp > 1:  # that schedule cannot exchange lengths: at PP2 it swaps them
                longest = max(len(batch.tokens) for batch in batches)
                batches = [batch.extended(longest) for batch in batches]
            shares.append(
                [
                    Microbatch(part, batch, loss and loss.select(part), router_scale)
                    for part, batch in zip(parts, batches, strict=True)
                ]
            )
        by_rank = {rank: shares[data_rank] for rank, data_rank in enumerate(self._data_ranks)}
        results = self._ranks.workers.pool.wait(self._ranks.scatter(Backend.compute, by_rank))
        return BatchResult.gather(chain.from_iterable(results))

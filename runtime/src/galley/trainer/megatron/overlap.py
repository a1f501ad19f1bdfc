"""Reduces gradients during the backward pass, and gathers parameters until they are first used.

Megatron's DDP lays out the buckets, and this module times their collectives. Megatron's own timing
allows one schedule for each update and needs every parameter to get a gradient. It also waits for
a parameter in its own module's forward pass, which the head never runs.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch import Tensor

from galley.trainer.megatron.model import Stage

BUCKET_ELEMENTS: int | None = None
"""With None, Megatron chooses: 40 million, or a million for each data-parallel rank."""


class Chunk(DistributedDataParallel):  # type: ignore[misc]
    """Holds a stage's parameters and gradients in buckets, and starts no collective by itself."""

    def __init__(self, stage: Stage, on_gradient: Callable[[Tensor], None]) -> None:
        self._on_gradient = on_gradient
        settings = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=True,  # or there is only one bucket
            overlap_param_gather=True,  # or the optimizer's step gathers
            bucket_size=BUCKET_ELEMENTS,
        )
        super().__init__(stage.config, settings, stage)
        self.disable_forward_pre_hook(param_sync=False)

    @property
    def all_buffers(self) -> list[Any]:
        return [*self.buffers, *self.expert_parallel_buffers]

    def finish_grad_sync(self, **unused: Any) -> None:
        """Does nothing, since `finalize_model_grads` calls it when the buckets are reduced."""

    def _make_backward_post_hook(self, parameter: Any) -> Callable[..., None]:
        def add_to_bucket(*unused: Any) -> None:
            if parameter.grad is not None and not parameter.grad_added_to_main_grad:
                parameter.main_grad.add_(parameter.grad)
            parameter.grad = None
            self._on_gradient(parameter)

        return add_to_bucket


class Bucket:
    """Runs the collectives of one of Megatron's buckets, of which each rank owns an equal share."""

    def __init__(self, bucket: Any, group: dist.ProcessGroup) -> None:
        self.parameters: set[Tensor] = bucket.params
        self._values, self._gradients, self._group = bucket.param_data, bucket.grad_data, group
        share = len(self._values) // group.size()
        self._own = slice(group.rank() * share, (group.rank() + 1) * share)
        self._work: Any = None

    def start_reduction(self) -> None:
        self._work = dist.reduce_scatter_tensor(
            self._gradients[self._own], self._gradients, group=self._group, async_op=True
        )

    def start_gather(self) -> None:
        self._work = dist.all_gather_into_tensor(
            self._values, self._values[self._own], self._group, async_op=True
        )

    def wait(self) -> None:
        """Orders later work after the collective. On a device, the host goes on at once."""
        if self._work is not None:
            self._work.wait()
            self._work = None

    def clear_other_shares(self) -> None:
        """Zeroes the gradients that their owners have received, so that none is counted twice."""
        self._gradients[: self._own.start].zero_()
        self._gradients[self._own.stop :].zero_()


class Overlap:
    """Wraps a rank's stages, and runs their data-parallel collectives beside their passes."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.chunks = [Chunk(stage, self._note_gradient) for stage in stages]
        # Each list is in the order of the backward pass.
        self._by_buffer = [
            [Bucket(bucket, buffer.data_parallel_group) for bucket in buffer.buckets]
            for chunk in reversed(self.chunks)
            for buffer in chunk.all_buffers
            if buffer.data_parallel_group.size() > 1
        ]
        self._unreduced: list[deque[Bucket]] = []
        self._finished: set[Tensor] = set()
        self._is_last_microbatch, self._holds_sums = True, False
        stages[0].config.no_sync_func = self._before_last_microbatch

        buckets, in_order = [bucket for own in self._by_buffer for bucket in own], []
        for stage in stages:
            layers = stage.decoder.layers
            users = {layer: set(layer.parameters()) for layer in layers}
            # A stage waits for all that is outside its layers, such as the head, as it starts.
            users = {stage: set(stage.parameters()) - set(layers.parameters()), **users}
            for module, parameters in users.items():
                needed = [bucket for bucket in buckets if bucket.parameters & parameters]
                module.register_forward_pre_hook(partial(_wait_for, needed))
                in_order += needed
        self._buckets = list(dict.fromkeys(in_order))
        """Lists the buckets in the order in which a forward pass needs them."""

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Adds the gradients of a schedule that runs in the block to their owners' shares."""
        for bucket in self._buckets if self._holds_sums else ():
            bucket.clear_other_shares()
        self._unreduced, self._finished = [deque(own) for own in self._by_buffer], set()
        yield
        for queue in self._unreduced:  # these have a parameter that got no gradient
            while queue:
                queue.popleft().start_reduction()
        self.wait()
        self._holds_sums = True

    def zero_gradients(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self._holds_sums = False

    def start_gathers(self) -> None:
        """Starts all the gathers at once, so that a reader need only wait, on its own rank."""
        for bucket in self._buckets:
            bucket.start_gather()

    def wait(self) -> None:
        _wait_for(self._buckets)

    @contextmanager
    def _before_last_microbatch(self) -> Iterator[None]:
        self._is_last_microbatch = False
        try:
            yield
        finally:
            self._is_last_microbatch = True

    def _note_gradient(self, parameter: Tensor) -> None:
        """Starts the reductions that are ready, in a fixed order so that all ranks agree on it."""
        if self._is_last_microbatch:
            self._finished.add(parameter)
            for queue in self._unreduced:
                while queue and queue[0].parameters <= self._finished:
                    queue.popleft().start_reduction()


def _wait_for(buckets: Iterable[Bucket], *unused: Any) -> None:
    for bucket in buckets:
        bucket.wait()

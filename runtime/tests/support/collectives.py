"""Records, on a rank, the order of its layers' passes and of its data-parallel collectives."""

from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)

from galley.trainer.backend import PARAMETER

EVENTS = []
SMALL_BUCKET = 2000


def take_events(worker):
    events, EVENTS[:] = list(EVENTS), []
    return events


def watch_layers(worker):
    backend = worker.objects["policy"]
    if backend.spec.settings.backend == "fsdp":
        layers = backend.model.model.layers
    else:
        layers = [layer for stage in backend._stages for layer in stage.decoder.layers]
    for number, layer in enumerate(layers):
        layer.input_layernorm.register_forward_hook(partial(_note_layer, number))


def _note_layer(number, norm, inputs, output):
    EVENTS.append(f"forward {number}")
    if output.requires_grad:
        output.register_hook(lambda _: EVENTS.append(f"backward {number}"))


def watch_fsdp(worker):
    def noting(event, call):
        def noted(*args, **kwargs):
            EVENTS.append(event)
            return call(*args, **kwargs)

        return noted

    DefaultAllGather.__call__ = noting("gather", DefaultAllGather.__call__)
    DefaultReduceScatter.__call__ = noting("reduce", DefaultReduceScatter.__call__)


def delay_megatron(settings, worker):
    """Makes the buckets small, and has their collectives deliver only when they are waited for."""
    worker.platform.prepare_megatron(settings)
    from galley.trainer.megatron import overlap

    overlap.BUCKET_ELEMENTS = SMALL_BUCKET
    overlap.dist = SimpleNamespace(
        reduce_scatter_tensor=partial(_Delayed, "reduce", dist.reduce_scatter_tensor),
        all_gather_into_tensor=partial(_Delayed, "gather", dist.all_gather_into_tensor),
    )


class _Delayed:
    """Reads its input at once, and leaves NaN in its output until `wait`."""

    def __init__(self, event, collective, output, tensor, group, async_op):
        assert async_op
        EVENTS.append(event)
        self._event, self._output, self._result = event, output, torch.empty_like(output)
        self._work = collective(self._result, tensor.clone(), group=group, async_op=True)
        output.fill_(torch.nan)

    def wait(self):
        EVENTS.append(f"wait for {self._event}")
        self._work.wait()
        self._output.copy_(self._result)


def parameters_are_finite(worker):
    backend = worker.objects["policy"]
    blocks = (block for name in backend.spec.tensors for block in backend.blocks(PARAMETER, name))
    return all(block.values.isfinite().all() for block in blocks)


def count_buckets(worker):
    """Counts, from Megatron's own lists, the buckets that this rank shares with others."""
    chunks = worker.objects["policy"]._optimizer.chunks
    buffers = [b for chunk in chunks for b in (*chunk.buffers, *chunk.expert_parallel_buffers)]
    return sum(len(b.buckets) for b in buffers if b.data_parallel_world_size > 1)


def count_host_waits(worker):
    """Returns the waits so far, on a rank that runs over the stand-in."""
    from strict_device import waits

    return waits.counts.total()


def roles_under_fsdp2(worker):
    models = {role: getattr(held, "model", None) for role, held in worker.objects.items()}
    return {role for role, model in models.items() if isinstance(model, FSDPModule)}

"""Shards a model over all ranks with FSDP2. Each rank holds a range of every tensor's rows."""

from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from galley.model.causal import CausalModel
from galley.packing.collectives import Group
from galley.plan.unsharded import Unsharded


def shard_model(
    model: CausalModel,
    device: torch.device,
    dtype: torch.dtype,
    offload: bool,
    unsharded: Unsharded,
) -> None:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    placement = CPUOffloadPolicy(pin_memory=device.type != "cpu") if offload else OffloadPolicy()
    for module in (*model.model.layers, model):
        # The root's head is used after its forward pass, so it stays gathered.
        sharded = fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            offload_policy=placement,
            reshard_after_forward=module is not model and not unsharded.parameters,
        )
        # The loss is normalised already, so gradients are summed, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    # FSDP2 prefetches by itself in the backward pass, but forwards only if the host runs ahead.
    for layer, following in pairwise(model.model.layers):
        layer.set_modules_to_forward_prefetch([following])


def prepare_microbatch(model: CausalModel, unsharded: Unsharded, *, is_last: bool) -> None:
    """Says what stays whole after the next micro-batch. Nothing does after the last backward."""
    assert isinstance(model, FSDPModule)
    model.set_requires_gradient_sync(is_last or not unsharded.gradients)
    model.set_reshard_after_backward(is_last or not unsharded.parameters)


def reshard(model: CausalModel) -> None:
    """Frees what a forward pass has left gathered, which an update would make stale."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def context_group(cp: int) -> Group:
    if cp == 1:
        return None
    group: dist.ProcessGroup = dist.new_subgroups(cp)[0]
    return group


def local(tensor: Tensor) -> Tensor:
    """Returns a detached view of this rank's rows."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor

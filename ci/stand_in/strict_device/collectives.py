"""NCCL and HCCL as gloo, behind the checks that they make of each tensor."""

from collections import Counter
from types import SimpleNamespace
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed import distributed_c10d

from strict_device import memory
from strict_device.launches import launch
from strict_device.memory import tensors_in
from strict_device.state import require, unchecked

DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_device_groups: WeakSet[dist.ProcessGroup] = WeakSet()
KINDS = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
}
calls: Counter[str] = Counter()
"""This process's collectives among two or more ranks, by kind."""
sizes: Counter[str] = Counter()
"""Their bytes. A call counts its input or its output, whichever is larger."""


def serve_backend(name: str) -> None:
    """Makes each process group that asks for the backend `name` a gloo group that is checked."""
    new_group = distributed_c10d._new_process_group_helper
    object_device = distributed_c10d._get_object_coll_device

    def new_checked_group(size, rank, ranks, backend, store, *args, **kwargs):
        if name not in backend:
            return new_group(size, rank, ranks, backend, store, *args, **kwargs)
        kwargs |= {"backend_options": None, "device_id": None}
        group, own_store = new_group(size, rank, ranks, "gloo", store, *args, **kwargs)
        if isinstance(group, dist.ProcessGroup):  # else this rank is no member
            _device_groups.add(group)
            gloo = group._get_backend(memory.HOST)
            group._register_backend(memory.device(), dist.ProcessGroup.BackendType.GLOO, gloo)
            distributed_c10d._world.pg_map[group] = (backend, own_store)
        return group, own_store

    def device_for_objects(group=None):
        is_checked = (group or dist.group.WORLD) in _device_groups
        return memory.device().type if is_checked else object_device(group)

    # gloo copies some results out of buffers of its own as it is waited for, which is no upload.
    dist.Work.wait = unchecked()(dist.Work.wait)
    dist.Backend.backend_type_map.setdefault(name, dist.ProcessGroup.BackendType.CUSTOM)
    distributed_c10d._new_process_group_helper = new_checked_group
    distributed_c10d._get_object_coll_device = device_for_objects


def run(operator: OpOverload, args: tuple, kwargs: dict):
    name = operator._opname
    boxed = next(value for value in args if isinstance(value, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(boxed)
    if group in _device_groups and name != "barrier":
        _check(name, tensors_in(args))
        if group.size() > 1:
            launch(name)
            _count(name, max(_bytes_in(argument) for argument in args))
        if name == "allgather_" and len({part.shape for part in args[0][0]}) > 1:
            return _gather_unequal(group, args[0], args[1][0])
    return operator(*args, **kwargs)


def check_functional(operator: OpOverload, args: tuple) -> None:
    """Checks a collective of the kind that DTensor uses, which names its group last."""
    group = args[-1]
    group = distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
    if isinstance(group, dist.ProcessGroup) and group in _device_groups:
        name = operator._opname
        memory.require_on_device(name, tensors_in(args))
        if group.size() > 1:
            _count(name, _bytes_in(args[0]) * (group.size() if "all_gather" in name else 1))


def _count(name: str, size: int) -> None:
    kind = next((KINDS[key] for key in KINDS if key in name.replace("_", "")), name.strip("_"))
    calls[kind] += 1
    sizes[kind] += size


def _bytes_in(argument: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in([argument]))


def _check(name: str, tensors: list[Tensor]) -> None:
    memory.require_on_device(name, tensors)
    for tensor in tensors:
        require(tensor.is_contiguous(), f"the tensors of {name} are contiguous")
        require(tensor.dtype in DTYPES, f"{name} takes no {tensor.dtype}")


def _gather_unequal(group: dist.ProcessGroup, outputs: list[list[Tensor]], own: Tensor):
    """Gathers parts of different sizes, which the devices' libraries can and gloo cannot."""
    outputs[0][group.rank()].copy_(own)
    for rank, part in enumerate(outputs[0]):
        (work := group.broadcast(part, rank)).wait()
    return outputs, work.boxed()


class SideGroup:
    """This is ProcessGroupNCCL or ProcessGroupHCCL, made apart from torch.distributed."""

    Options = SimpleNamespace

    def __init__(self, store, rank: int, size: int, options) -> None:
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)

    def alltoall_base(self, output: Tensor, tensor: Tensor, output_sizes, sizes, options):
        with unchecked():
            _check("alltoall_base", [output, tensor])
            return self._gloo.alltoall_base(output, tensor, output_sizes, sizes, options)

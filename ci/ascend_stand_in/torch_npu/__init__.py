"""A stand-in for torch_npu 2.10 on the CPU. It keeps the documented contracts, and proves no more.

Its "device" tensors are host tensors, and its HCCL is gloo.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from torch_npu import npu, profiler
from torch_npu.operators import (
    npu_fusion_attention,
    npu_grouped_matmul,
    npu_rms_norm,
    npu_rotary_mul,
    npu_swiglu,
)

__all__ = [
    "npu",
    "npu_fusion_attention",
    "npu_grouped_matmul",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_swiglu",
    "profiler",
]


class ProcessGroupHCCL:
    Options = SimpleNamespace

    def __new__(cls, store, rank, size, options):
        return _gloo(store, rank, size, options._timeout)


def _gloo(store, rank, size, timeout):
    npu.current_device()  # HCCL needs the device to be set
    return dist.ProcessGroupGloo(store, rank, size, timeout)


_C = SimpleNamespace(_distributed_c10d=SimpleNamespace(ProcessGroupHCCL=ProcessGroupHCCL))
dist.Backend.register_backend("hccl", _gloo, devices=["cpu"])
torch.npu = npu
torch.Tensor.npu = lambda tensor: tensor

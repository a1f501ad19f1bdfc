"""A stand-in for torch_npu 2.10. It keeps the documented contracts, and proves no more."""

import os
from types import SimpleNamespace

import torch

from strict_device import runtime
from strict_device.collectives import SideGroup, serve_backend
from strict_device.memory import tensors_in
from strict_device.state import process, require
from torch_npu import npu, profiler
from torch_npu.operators import (
    npu_fusion_attention,
    npu_fusion_attention_grad,
    npu_grouped_matmul,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
    npu_rms_norm,
    npu_rotary_mul,
    npu_swiglu,
)

__all__ = [
    "npu",
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_grouped_matmul",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_swiglu",
    "profiler",
]


def _visible_devices():
    """CANN finds no device at all unless their numbers rise."""
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is None:
        return runtime.DEVICES
    numbers = [int(name) for name in visible.split(",") if name]
    return len(numbers) if numbers == sorted(set(numbers)) else 0


def _refuse_float64(name, args, result):
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors_in([result]))
    require(not is_double, f"an NPU has no float64, which {name} made")


process.device_type, process.visible_devices = "npu", _visible_devices
process.rules.append(_refuse_float64)
torch.utils.rename_privateuse1_backend("npu")
runtime.serve_as(npu)
torch._register_device_module("npu", npu)
runtime.serve_accelerator()
serve_backend("hccl")
torch.Tensor.npu = lambda tensor: tensor.to("npu")
_C = SimpleNamespace(_distributed_c10d=SimpleNamespace(ProcessGroupHCCL=SideGroup))

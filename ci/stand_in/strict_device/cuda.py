"""torch.cuda, for a node of 16 GPUs of Hopper's generation."""

import os
import sys
from collections import Counter
from types import SimpleNamespace

import torch
import torch.distributed as dist

from strict_device import launches, runtime
from strict_device.collectives import SideGroup, serve_backend
from strict_device.flash_attention import serve_flash_attention
from strict_device.functions import HANDLERS
from strict_device.fused_norm import rms_norm
from strict_device.graphs import Graph, recording
from strict_device.state import process, require
from strict_device.wide_products import serve_wide_products

NAME, CAPABILITY = "stand-in GPU", (9, 0)
ALIGNMENT_BYTES = 16


class CountedGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()

    def replay(self) -> None:
        launches.launch("graph")
        launches.replayed.update(self.launches)
        super().replay()


def serve_cuda() -> None:
    process.device_type, process.visible_devices = "cuda", _visible_devices
    process.rules.append(_check_grouped_product)
    for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        runtime.configure_allocator(os.environ.get(variable, ""))
    runtime.serve_as(torch.cuda)
    runtime.serve_accelerator()
    properties = SimpleNamespace(
        name=NAME, total_memory=79 * 2**30, major=CAPABILITY[0], minor=CAPABILITY[1]
    )
    vars(torch.cuda).update(
        CUDAGraph=CountedGraph,
        graph=recording,
        get_device_capability=lambda device=None: CAPABILITY,
        get_device_name=lambda device=None: NAME,
        get_device_properties=lambda device=None: properties,
        is_bf16_supported=lambda including_emulation=True: True,
    )
    torch._C._accelerator_setAllocatorSettings = runtime.configure_allocator
    torch.cuda.nccl.version = lambda: (0, 0, 0)  # torch logs it when a collective fails
    dist.ProcessGroupNCCL = SideGroup
    serve_backend("nccl")
    serve_flash_attention()
    serve_wide_products()
    HANDLERS[torch.nn.functional.rms_norm] = rms_norm
    if os.environ.get("TRITON_INTERPRET") == "1":
        from strict_device.interpreter import serve_triton

        serve_triton()
    else:
        from strict_device import plain_triton

        sys.modules["galley.platform.kernels.triton_kernels"] = plain_triton


def _visible_devices() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return runtime.DEVICES
    return sum(name not in ("", "-1") for name in visible.split(","))


def _check_grouped_product(name: str, args: tuple, result: object) -> None:
    if name == "_grouped_mm":
        for matrix in args[:2]:
            require(matrix.dtype == torch.bfloat16, "the grouped product takes bfloat16")
            is_aligned = max(matrix.stride()[-2:]) * matrix.itemsize % ALIGNMENT_BYTES == 0
            require(is_aligned, "the grouped product's rows begin at multiples of 16 bytes")

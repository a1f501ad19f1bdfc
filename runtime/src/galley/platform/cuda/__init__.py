"""Runs on NVIDIA GPUs."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from types import MappingProxyType
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.profiler import ProfilerActivity

from galley.hardware import HARDWARE
from galley.platform.accelerator import Accelerator
from galley.platform.base import Network, Transport
from galley.platform.cuda.nccl import connect_over_nccl
from galley.platform.kernels.cuda import cuda_kernels
from galley.platform.kernels.table import Kernel, Missing

HOPPER = 9
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # in order of precedence
EXPANDABLE_SEGMENTS = re.compile(r"expandable_segments\s*:\s*True")


class CudaPlatform(Accelerator):
    name = "cuda"
    collective_backend = "nccl"
    ray_resource = "GPU"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    traced_activities = (ProfilerActivity.CPU, ProfilerActivity.CUDA)
    install_hint = "pip install -r ci/stacks/cuda.txt"
    stack = MappingProxyType(
        {
            "torch": "2.14.0",
            "transformers": "5.25.1",
            "megatron-core": "0.16.1",
            "ray": "2.61.0",
            "vllm": "0.35.0",
            "flash-linear-attention": "0.6.2",
        }
    )

    def __init__(self) -> None:
        super().__init__()
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    @property
    def _api(self) -> Any:
        return torch.cuda

    def device_count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def claim_device(self, local_rank: int, local_ranks: int) -> torch.device:
        # On Hopper, flash-linear-attention would compile a fast-math TileLang kernel at the first
        # backward pass, to work around a fault that the stack's triton no longer has.
        os.environ.setdefault("FLA_TILELANG", "0")
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)

    def hardware(self) -> str | None:
        return next((name for name in HARDWARE if name in self.device_name().lower()), None)

    def worker_environment(self, network: Network) -> dict[str, str]:
        variables = super().worker_environment(network)
        if network.interface:
            variables["NCCL_SOCKET_IFNAME"] = f"={network.interface}"  # without "=" it is a prefix
        return variables

    @contextmanager
    def shareable_memory(self) -> Iterator[None]:
        """Turns expandable segments off: sharing them needs a system call that containers deny."""
        settings = next(
            (os.environ[name] for name in ALLOCATOR_VARIABLES if name in os.environ), ""
        )
        if not EXPANDABLE_SEGMENTS.search(settings):
            yield
            return
        # The whole string is given each time, since torch resets the options that it leaves out.
        configure = torch._C._accelerator_setAllocatorSettings
        configure(EXPANDABLE_SEGMENTS.sub("expandable_segments:False", settings))
        try:
            yield
        finally:
            configure(settings)

    def connect_ranks(self, device: torch.device) -> Transport | None:
        return connect_over_nccl(device)

    def side_group(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(store, rank, size, options)

    def fused_kernels(self, dtype: torch.dtype) -> Mapping[str, Kernel | Missing]:
        return cuda_kernels(dtype, torch.cuda.get_device_capability()[0])

    def can_capture_graph(self, dtype: torch.dtype, has_experts: bool) -> bool:
        # Before Hopper, the grouped product reads its offsets on the host.
        return not has_experts or (
            self.is_fused("experts", dtype) and torch.cuda.get_device_capability()[0] >= HOPPER
        )

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        # Graphs run one at a time, so they share their memory. A pool ends with its last graph.
        living = next(iter(self._graphs), None)
        pool = None if living is None else living.pool()
        # NCCL's watchdog thread makes calls that the default mode would forbid.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            output = step()
        self._graphs.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

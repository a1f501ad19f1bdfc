"""The host's own processors."""

import ctypes
import resource
import sys
from functools import cache

import torch
from torch import Tensor

from galley.platform.base import Platform
from galley.platform.cpu_megatron import redirect_megatron_to_cpu

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MMAP_THRESHOLD_BYTES, TRIM_THRESHOLD_BYTES = 2**30, 2**31 - 1
FEW_ROWS = 128


@cache
def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "malloc_trim") else None


class CpuPlatform(Platform):
    name = "cpu"
    default_dtype = torch.float32
    collective_backend = "gloo"
    start_method = "forkserver"

    def device_count(self) -> int:
        return 1

    def holds(self, ranks: int) -> bool:
        return True

    def worker_environment(self) -> dict[str, str]:
        return super().worker_environment() | {
            # Compiling Megatron's small fused functions takes far longer than running them.
            "TORCH_COMPILE_DISABLE": "1",
            # It warns on import of each GPU library that it does without.
            "PYTHONWARNINGS": "ignore",
        }

    def prepare_megatron(self) -> None:
        redirect_megatron_to_cpu()

    def claim_device(self, local_rank: int, local_ranks: int) -> torch.device:
        if local_ranks > 1:
            torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
        elif libc := _glibc():
            # By default each large tensor is mapped afresh, and page faults take a fifth of a step.
            libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
            libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        return torch.device("cpu")

    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        if rows.requires_grad or rows.numel() > FEW_ROWS * weight.shape[1]:
            return super().linear(rows, weight)
        # With few rows, as in decoding, MKL is up to twice as fast with the weight on the left.
        product = weight @ rows.reshape(-1, weight.shape[1]).T
        return product.T.contiguous().view(*rows.shape[:-1], len(weight))

    def release_memory(self) -> None:
        if libc := _glibc():
            libc.malloc_trim(0)

    def peak_memory_bytes(self) -> int:
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit

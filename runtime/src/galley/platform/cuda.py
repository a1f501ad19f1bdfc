"""NVIDIA GPUs."""

import torch

from galley.platform.base import Platform


class CudaPlatform(Platform):
    name = "cuda"
    default_dtype = torch.bfloat16
    collective_backend = "nccl"

    def device_count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def claim_device(self, local_rank: int, local_ranks: int) -> torch.device:
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def peak_memory_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()

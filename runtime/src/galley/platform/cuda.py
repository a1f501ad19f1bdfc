"""NVIDIA GPUs."""

import os
import pickle
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.multiprocessing.reductions import reduce_tensor

from galley.platform.base import Platform

DEVICE_INDEX_ARGUMENT = 6


class CudaPlatform(Platform):
    name = "cuda"
    default_dtype = torch.bfloat16
    collective_backend = "nccl"
    ray_resource = "GPU"

    def device_count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def claim_device(self, local_rank: int, local_ranks: int) -> torch.device:
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)

    def release_memory(self) -> None:
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()

    def peak_memory_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()

    def replica_environment(self, devices: range) -> dict[str, str]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else [str(n) for n in range(devices.stop)]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names[n] for n in devices)}

    def side_group(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(store, rank, size, options)

    def share(self, tensor: Tensor) -> bytes:
        return pickle.dumps(reduce_tensor(tensor))

    def open_shared(self, handle: bytes, device: torch.device) -> Tensor:
        rebuild, arguments = pickle.loads(handle)
        arguments = list(arguments)
        arguments[DEVICE_INDEX_ARGUMENT] = device.index  # each process counts the devices it sees
        tensor: Tensor = rebuild(*arguments)
        return tensor

"""Implements what torch.cuda and torch.npu have in common."""

import os
import pickle
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from galley.platform.base import Platform

DEVICE_INDEX_ARGUMENT = 6  # in the arguments of torch's function that rebuilds a shared tensor


class Accelerator(Platform):
    default_dtype = torch.bfloat16
    visible_devices_variable: str

    @property
    @abstractmethod
    def _api(self) -> Any:
        """Returns the vendor's module, such as torch.cuda."""

    def device_name(self) -> str:
        return str(self._api.get_device_name(0))

    def total_memory_bytes(self) -> int:
        return int(self._api.get_device_properties(0).total_memory)

    def peak_memory_bytes(self) -> int:
        return int(self._api.max_memory_allocated())

    def release_memory(self) -> None:
        self._api.synchronize()  # memory that another stream still uses would stay
        self._api.ipc_collect()
        self._api.empty_cache()

    def megatron_tp_environment(self) -> dict[str, str]:
        # With one queue, a layer's collective starts before the product that should hide it.
        # MindSpeed asks for the same variable. It would slow FSDP2 and vLLM.
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}

    def replica_environment(self, devices: range) -> dict[str, str]:
        visible = os.environ.get(self.visible_devices_variable)
        names = visible.split(",") if visible else [str(n) for n in range(devices.stop)]
        return {self.visible_devices_variable: ",".join(names[n] for n in devices)}

    def share(self, tensor: Tensor) -> bytes:
        return pickle.dumps(reductions.reduce_tensor(tensor))  # torch_npu replaces this function

    def open_shared(self, handle: bytes, device: torch.device) -> Tensor:
        rebuild, arguments = pickle.loads(handle)
        arguments = list(arguments)
        arguments[DEVICE_INDEX_ARGUMENT] = device.index  # each process numbers its own devices
        tensor: Tensor = rebuild(*arguments)
        return tensor

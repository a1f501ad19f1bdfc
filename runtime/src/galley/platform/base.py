"""What the runtime asks of the hardware. The kernels here are the portable references."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from galley.platform.attention import blocked_attention
from galley.platform.experts import sequential_experts
from galley.platform.recurrent import packed_convolution, packed_delta_rule
from galley.platform.segments import Segments


@dataclass(frozen=True)
class Network:
    """How other nodes reach this one."""

    address: str
    interface: str | None


LOOPBACK = Network("127.0.0.1", "lo0" if sys.platform == "darwin" else "lo")


class Platform(ABC):
    name: str
    default_dtype: torch.dtype
    collective_backend: str
    ray_resource: str
    vllm_sleep_level = 2
    """2 discards the weights, which the next sync replaces anyway; 1 keeps them on the host."""
    start_method = "spawn"
    """Of worker processes. A device's runtime does not survive a fork."""
    kernels: Mapping[str, str] = MappingProxyType(
        {
            "attention": "torch's scaled_dot_product_attention, on blocks of segments",
            "convolution": "portable, by gathering",
            "delta rule": "portable, in chunks",
            "experts": "one product an expert",
        }
    )

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def claim_device(self, local_rank: int, local_ranks: int) -> torch.device:
        """Sets this process up to compute on its device."""

    @abstractmethod
    def release_memory(self) -> None:
        """Hands memory that the allocator holds, but does not use, back to the system."""

    @abstractmethod
    def peak_memory_bytes(self) -> int: ...

    @abstractmethod
    def side_group(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        """A process group apart from torch.distributed's default one."""

    @abstractmethod
    def share(self, tensor: Tensor) -> bytes:
        """A handle by which one other process on the same device can read the tensor."""

    @abstractmethod
    def open_shared(self, handle: bytes, device: torch.device) -> Tensor: ...

    def holds(self, ranks: int) -> bool:
        return ranks <= self.device_count()

    def worker_environment(self, network: Network) -> dict[str, str]:
        """Defaults for every process of a job."""
        return {"GLOO_SOCKET_IFNAME": network.interface} if network.interface else {}

    def replica_environment(self, devices: range) -> dict[str, str]:
        """What a vLLM replica on these of the node's devices must have."""
        return {}

    def vllm_arguments(self) -> dict[str, Any]:
        """Engine arguments that this platform insists on."""
        return {}

    def vllm_problem(self) -> str | None:
        """Why the vLLM at hand cannot run on this platform."""
        return None

    def prepare_megatron(self) -> None:  # noqa: B027 - most platforms need nothing
        """Runs in a worker before it builds anything of Megatron's."""

    def compute_dtype(self, name: str) -> torch.dtype:
        dtypes = {"auto": self.default_dtype, "float32": torch.float32, "bfloat16": torch.bfloat16}
        return dtypes[name]

    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        return torch.nn.functional.linear(rows, weight)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        """Causal attention of [tokens, heads, dim] in which a segment also sees its parent."""
        return blocked_attention(query, key, value, segments, scale)

    def convolution(self, row: Tensor, weight: Tensor, segments: Segments) -> Tensor:
        return packed_convolution(row, weight, segments)

    def delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        segments: Segments,
    ) -> tuple[Tensor, Tensor]:
        """A segment starts from its parent's final state. Also returns the parents' states."""
        return packed_delta_rule(query, key, value, log_decay, beta, segments)

    def experts(
        self, hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        return sequential_experts(hidden, chosen, weights, gate_up, down)

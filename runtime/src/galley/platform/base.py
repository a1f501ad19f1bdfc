"""Defines Platform, the interface between the runtime and the hardware."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.profiler import ProfilerActivity

from galley.hardware import HARDWARE
from galley.platform.kernels.experts import AdaptedExperts, Experts, count_rows
from galley.platform.kernels.head import HeadTask, add_weight_gradient
from galley.platform.kernels.recurrent import DecayWeights
from galley.platform.kernels.segments import Segments
from galley.platform.kernels.table import PORTABLE, Kernel, Missing
from galley.platform.rating import measured_flops
from galley.recipe.schema import Trainer


@dataclass(frozen=True)
class Network:
    """Says how other nodes reach this one."""

    address: str
    interface: str | None


@dataclass(frozen=True)
class Transport:
    """Names the network that carries collectives between nodes."""

    name: str
    is_tcp: bool


LOOPBACK = Network("127.0.0.1", "lo0" if sys.platform == "darwin" else "lo")


class Platform(ABC):
    name: str
    default_dtype: torch.dtype
    collective_backend: str
    ray_resource: str
    vllm_sleep_level = 2
    """Level 2 discards the weights, which the next sync replaces. Level 1 offloads them."""
    can_mix_megatron_layouts = True
    """True if one process can hold Megatron models with different process groups."""
    can_replay_divided_experts = True
    """True if vLLM reports every token's experts under expert parallelism."""
    start_method = "spawn"
    """Workers are spawned, since a device's runtime does not survive a fork."""
    traced_activities: Sequence[ProfilerActivity] = (ProfilerActivity.CPU,)
    stack: Mapping[str, str]
    """Maps each distribution to a version that is known to work with the others."""
    install_hint: str

    def __init__(self) -> None:
        self._avoided: Mapping[str, str] = {}
        self._kernels: dict[torch.dtype, dict[str, Kernel]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # each process finds its own kernels

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def device_name(self) -> str: ...

    @abstractmethod
    def total_memory_bytes(self) -> int: ...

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
        """Returns a process group that is independent of torch.distributed's default one."""

    @abstractmethod
    def share(self, tensor: Tensor) -> bytes:
        """Returns a handle by which one other process on the same device can read the tensor.

        The tensor must have been allocated under `shareable_memory`.
        """

    @abstractmethod
    def open_shared(self, handle: bytes, device: torch.device) -> Tensor: ...

    def shareable_memory(self) -> AbstractContextManager[object]:
        """Returns a context whose new tensors can be passed to `share`."""
        return nullcontext()

    def connect_ranks(self, device: torch.device) -> Transport | None:
        """Returns the ranks' network, if known. Call it before any other collective."""
        return None

    def hardware(self) -> str | None:
        """Returns the devices' name in `galley.hardware`, if they have one."""
        return None

    def peak_flops(self, dtype: torch.dtype, device: torch.device) -> float:
        if dtype == torch.bfloat16 and (name := self.hardware()):
            return HARDWARE[name].bfloat16_tflops * 1e12
        return measured_flops(self.linear, dtype, device)

    def tracing(self, folder: Path, name: str) -> AbstractContextManager[object]:
        """Returns a profiler context, which writes a trace whose name begins with `name`."""
        write = torch.profiler.tensorboard_trace_handler(str(folder), name, use_gzip=True)
        return torch.profiler.profile(activities=self.traced_activities, on_trace_ready=write)

    def holds(self, ranks: int) -> bool:
        return ranks <= self.device_count()

    def worker_environment(self, network: Network) -> dict[str, str]:
        """Returns default environment variables for every process of a job."""
        return {"GLOO_SOCKET_IFNAME": network.interface} if network.interface else {}

    def megatron_tp_environment(self) -> dict[str, str]:
        """Returns default environment variables for a rank under Megatron's tensor parallelism."""
        return {}

    def replica_environment(self, devices: range) -> dict[str, str]:
        """Returns the environment variables for a replica on these devices of the node."""
        return {}

    def vllm_arguments(self) -> dict[str, Any]:
        """Returns the vLLM engine arguments that this platform requires."""
        return {}

    def vllm_problem(self) -> str | None:
        """Returns why the installed vLLM cannot run on this platform, or None if it can."""
        return None

    def prepare_vllm_worker(self, worker: Any) -> None:  # noqa: B027 - most platforms need nothing
        """Adapts one of vLLM's workers to this platform, once its model is loaded."""

    def prepare_megatron(self, layout: Trainer) -> None:  # noqa: B027 - most platforms need nothing
        """Adapts Megatron to this platform. A worker calls it before importing Megatron."""

    def compute_dtype(self, name: str) -> torch.dtype:
        dtypes = {"auto": self.default_dtype, "float32": torch.float32, "bfloat16": torch.bfloat16}
        return dtypes[name]

    def can_capture_graph(self, dtype: torch.dtype, has_experts: bool) -> bool:
        """True if a model's forward pass can be captured as a device graph."""
        return False

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Captures `step` as a graph without running it, and returns a function to replay it.

        The replay's result is valid until the next replay of any graph.
        """
        return step

    def fused_kernels(self, dtype: torch.dtype) -> Mapping[str, Kernel | Missing]:
        return {}

    def avoid(self, reasons: Mapping[str, str]) -> None:
        """Disables the fused kernels of exactly these operations, each for the given reason."""
        self._avoided, self._kernels = reasons, {}

    def kernel(self, operation: str, dtype: torch.dtype) -> Kernel:
        if dtype not in self._kernels:
            kernels = dict(PORTABLE)
            for name, fused in self.fused_kernels(dtype).items():
                usable = Missing(self._avoided[name]) if name in self._avoided else fused
                if isinstance(usable, Missing):
                    usable = replace(PORTABLE[name], slow_because=usable.reason)
                kernels[name] = usable
            self._kernels[dtype] = kernels
        return self._kernels[dtype][operation]

    def is_fused(self, operation: str, dtype: torch.dtype) -> bool:
        return self.kernel(operation, dtype).function is not PORTABLE[operation].function

    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        return torch.nn.functional.linear(rows, weight)

    def add_weight_gradient(self, total: Tensor, output_grad: Tensor, rows: Tensor) -> None:
        """Adds the weight gradient of `linear` to the float32 `total`."""
        add_weight_gradient(total, output_grad, rows)

    def head(self, hidden: Tensor, weight: Tensor, task: HeadTask) -> tuple[Tensor, Tensor]:
        """Returns each target's log-probability and its distribution's entropy, in float32."""
        log_probs, entropy = self.kernel("head", hidden.dtype).function(hidden, weight, task)
        return log_probs, entropy

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        """Computes causal attention on [tokens, heads, dim]. A segment also sees its ancestors."""
        return self._run("attention", query, key, value, segments, scale)

    def convolution(
        self,
        row: Tensor,
        weight: Tensor,
        segments: Segments,
        silu: bool = False,
        initial: Tensor | None = None,
    ) -> Tensor:
        return self._run("convolution", row, weight, segments, silu, initial)

    def convolution_step(self, inputs: Tensor, weight: Tensor, state: Tensor, silu: bool) -> Tensor:
        return self._run("convolution step", inputs, weight, state, silu)

    def delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        segments: Segments,
        decay_weights: DecayWeights | None = None,
        initial: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Runs the gated delta rule. A segment starts from its parent's final state.

        In a row without parents, it may start from its `initial` state. The final states, which
        are also returned, are valid only without parents and gradients.
        """
        kernel = self.kernel("delta rule", value.dtype).function
        output, states = kernel(
            query, key, value, log_decay, beta, segments, decay_weights, initial
        )
        return output, states

    def delta_rule_step(
        self, columns: Sequence[Tensor], state: Tensor, decay_weights: DecayWeights | None
    ) -> Tensor:
        """Runs one token of each sample, given as `delta_rule` takes it, and updates `state`."""
        kernel = self.kernel("delta rule step", columns[2].dtype).function
        output: Tensor = kernel(*columns, state, decay_weights)
        return output

    def gated_norm(self, hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._run("gated norm", hidden, gate, weight, eps)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
        if offset or weight.dtype != hidden.dtype:  # bfloat16 would round the weight away
            return self._run("norm", hidden.float(), weight.float() + offset, eps).to(hidden.dtype)
        return self._run("norm", hidden, weight, eps)

    def rotary(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self._run("rotary", heads, cos, sin)

    def swiglu(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return self._run("swiglu", gate, up)

    def permute(self, tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a row for each token and chosen expert, sorted by expert, and where each went."""
        rows, places = self.kernel("permute", tokens.dtype).function(tokens, chosen)
        return rows, places

    def unpermute(self, rows: Tensor, weights: Tensor, places: Tensor) -> Tensor:
        """Finds each token's rows at the `places` that `permute` gave, and sums them by weight."""
        return self._run("unpermute", rows, weights.to(rows.dtype), places)

    def sorted_experts(
        self, rows: Tensor, counts: Tensor, gate_up: Experts, down: Experts
    ) -> Tensor:
        """Applies each SwiGLU expert to its own `rows`, which are sorted by expert."""
        inner = self._grouped_linear(rows, gate_up, counts)
        inner = self.swiglu(inner) if len(rows) else inner.chunk(2, -1)[0]
        return self._grouped_linear(inner, down, counts)

    def experts(
        self, hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Experts, down: Experts
    ) -> Tensor:
        count = len(down.weight if isinstance(down, AdaptedExperts) else down)
        rows, places = self.permute(hidden, chosen)
        outputs = self.sorted_experts(rows, count_rows(chosen, count), gate_up, down)
        return self.unpermute(outputs, weights, places)

    def _grouped_linear(self, rows: Tensor, experts: Experts, counts: Tensor) -> Tensor:
        if not isinstance(experts, AdaptedExperts):
            return self._run("experts", rows, experts, counts)
        low_rank = self._run("experts", rows, experts.a, counts) * experts.scale
        update = self._run("experts", low_rank, experts.b, counts)
        return self._run("experts", rows, experts.weight, counts) + update

    def _run(self, operation: str, first: Tensor, *rest: Any) -> Tensor:
        output: Tensor = self.kernel(operation, first.dtype).function(first, *rest)
        return output

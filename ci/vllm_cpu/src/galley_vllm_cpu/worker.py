"""vLLM's CPU worker, with the kernels replaced, a small memory, and a sleep that forgets."""

import ctypes
import gc
import os
from functools import partial, partialmethod
from typing import Any

import torch
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.lora.punica_wrapper import utils as punica_utils
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils import system_utils
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.executor import multiproc_executor
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.cpu_worker import CPUWorker

from galley.platform.cpu.gloo import share_one_gloo_device
from galley_vllm_cpu import batch, experts, layers

DEVICE_BYTES = 2**28
"""What `gpu_memory_utilization` is a share of, so that many workers fit on one host."""

# A reader of vLLM's queues spins for a second after each message, and here workers share cores.
SpinCondition.__init__ = partialmethod(SpinCondition.__init__, busy_loop_s=0)
# vLLM inspects a model's class in a new process, which imports vLLM again, to keep CUDA untouched.
registry._run_in_subprocess = lambda function: function()
# In a Ray actor vLLM would spawn its workers, for their use of Ray, and each would import it again.
system_utils.is_in_ray_actor = lambda: False
# A forked worker need not collect its parent's garbage, nor set up its logging again.
os.register_at_fork(after_in_child=gc.freeze)
multiproc_executor.configure_logging = lambda config: None


class PlainTorchWorker(CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        _replace_kernels()
        share_one_gloo_device()
        # vLLM tells from the count of devices which workers share the first one's node.
        type(current_platform).devices = vllm_config.parallel_config.local_world_size
        cache = vllm_config.cache_config
        share = cache.gpu_memory_utilization or 1.0  # `vllm serve` leaves it unset
        cache.kv_cache_memory_bytes = int(share * DEVICE_BYTES)
        self._asleep: set[str] = set()
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        super().init_device()
        # Asynchronous scheduling calls wait_stream, which vLLM 0.23's placeholder stream lacks.
        self.model_runner.async_output_copy_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def sleep(self, level: int = 1) -> None:
        self._asleep = {"weights", "kv_cache"}
        for parameter in self.model_runner.get_model().parameters() if level == 2 else ():
            parameter.data.fill_(torch.nan)

    def wake_up(self, tags: list[str] | None = None) -> None:
        self._asleep -= set(tags or self._asleep)

    def update_weights(self, update_info: Any) -> None:
        assert "weights" not in self._asleep, "a device would have no memory to write to"
        super().update_weights(update_info)

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        assert not self._asleep, f"a device would have no {self._asleep}"
        return super().execute_model(*args, **kwargs)


class _RewindableGenerator(torch.Generator):
    """vLLM 0.23 rewinds a request's generator after a partial prefill, by a GPU-only call."""

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> None:
        self.manual_seed(self.initial_seed())


def _copy_regions(sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor) -> None:
    for source, target, size in zip(
        sources.tolist(), targets.tolist(), sizes.tolist(), strict=True
    ):
        ctypes.memmove(target, source, size)


def _replace_kernels() -> None:
    compiled = {
        "init_cpu_memory_env": lambda nodes: None,
        "greedy_argmax": lambda logits: logits.argmax(-1),
        "prepack_moe_weight": lambda weight, packed, isa: packed.copy_(weight),
        "cpu_fused_moe": layers.experts,
        **batch.KERNELS,
    }
    for name, kernel in compiled.items():
        setattr(torch.ops._C, name, kernel)
    cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    cpu_attn.ops.cpu_attn_reshape_and_cache = layers.write_cache
    cpu_attn.ops.cpu_attention_with_kv_cache = layers.paged_attention
    cpu_attn.CPUAttentionBackend.supports_head_size = classmethod(lambda cls, size: True)
    gdn_attention.register_cpu_gdn_attention_ops()
    torch.ops.vllm.cpu_gdn_attention_core = layers.gated_delta_net
    mamba_utils.batch_memcpy = _copy_regions
    if hasattr(topk_topp_sampler, "TopKTopPSampler"):  # vLLM 0.23
        sampler = topk_topp_sampler.TopKTopPSampler
        sampler.forward_cpu = sampler.forward_native
        cpu_attn._CPU_ARCH_PREFER_MIXED_BATCH = tuple(cpu_attn.CpuArchEnum)  # always paged
        torch.Generator = _RewindableGenerator
        experts.capture_routes()
        punica_utils.async_tensor_h2d = partial(punica_utils.async_tensor_h2d, pin_memory=False)
    else:
        experts.follow_expert_maps()
        experts.allow_adapters()
        experts.connect_routes()

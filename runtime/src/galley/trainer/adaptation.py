"""Chooses the quirks and kernels for a model family on the workers' platform."""

from dataclasses import dataclass
from functools import partial

from galley.cluster.group import WorkerGroup
from galley.cluster.worker import Worker
from galley.family import Quirk
from galley.model.source import SourceModel
from galley.plan.dimensions import Dimensions


@dataclass(frozen=True)
class Adaptation:
    quirks: list[Quirk]
    kernels: dict[str, str]
    slow: dict[str, str]
    """Maps each operation that runs without its fused kernel to the reason."""


def adapt(workers: WorkerGroup, source: SourceModel, dtype: str, vllm: bool = False) -> Adaptation:
    """Chooses on the workers, since the driver's node may lack the devices and libraries."""
    return workers.call("applying quirks", partial(_adapt, source, dtype, vllm))[0]


def _adapt(source: SourceModel, dtype: str, vllm: bool, worker: Worker) -> Adaptation:
    platform = worker.platform
    quirks = [
        quirk
        for quirk in source.family.quirks
        if quirk.applies(platform.name, platform.hardware())
        and (quirk.portable_kernels or (vllm and quirk.concerns_vllm))
    ]
    platform.avoid(
        {
            op: f"the quirk {q.name} rules the fused one out"
            for q in quirks
            for op in q.portable_kernels
        }
    )
    model = Dimensions.of(source.family, source.text_config)
    is_used = {
        "attention": model.attention_layers,
        "convolution": model.convolution_state,
        "delta rule": model.recurrent_state,
        "experts": model.layer_experts,
        "norm": True,
        "rotary": model.attention_layers,
        "swiglu": True,
    }
    kernels = {
        operation: platform.kernel(operation, platform.compute_dtype(dtype))
        for operation in is_used
        if is_used[operation]
    }
    return Adaptation(
        quirks,
        {operation: kernel.name for operation, kernel in kernels.items()},
        {op: kernel.slow_because for op, kernel in kernels.items() if kernel.slow_because},
    )

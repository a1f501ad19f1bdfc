"""Chooses the quirks and kernels for a model family on the workers' platform."""

from dataclasses import dataclass
from functools import partial

from galley.cluster.group import WorkerGroup
from galley.cluster.worker import Worker
from galley.family import Quirk
from galley.model.source import SourceModel

# What in a tensor's name shows that a model uses the operation.
MARKS = {
    "attention": "self_attn",
    "convolution": "conv1d",
    "delta rule": "A_log",
    "experts": "experts",
    "norm": "norm",
    "rotary": "self_attn",
    "swiglu": "mlp",
}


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
    kernels = {
        operation: platform.kernel(operation, platform.compute_dtype(dtype))
        for operation, mark in MARKS.items()
        if any(mark in name for name in source.tensors)
    }
    return Adaptation(
        quirks,
        {operation: kernel.name for operation, kernel in kernels.items()},
        {op: kernel.slow_because for op, kernel in kernels.items() if kernel.slow_because},
    )

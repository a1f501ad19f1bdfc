"""Chooses the quirks and kernels for a model family on the workers' platform."""

from dataclasses import dataclass
from functools import partial

from galley.cluster.group import WorkerGroup
from galley.cluster.worker import Worker
from galley.family import Quirk
from galley.model.source import SourceModel
from galley.plan.dimensions import Dimensions
from galley.platform.kernels.checks import check_kernel
from galley.trainer.spec import TrainerSpec

CHECKED_TOKENS = 135  # two of the delta rule's chunks, and a part of a third


@dataclass(frozen=True)
class Adaptation:
    quirks: list[Quirk]
    kernels: dict[str, str]
    slow: dict[str, str]
    """Maps each operation that runs without its fused kernel to the reason."""


def adapt(
    workers: WorkerGroup,
    source: SourceModel,
    dtype: str,
    vllm: bool = False,
    teacher: TrainerSpec | None = None,
) -> Adaptation:
    """Chooses on the workers, since the driver's node may lack the devices and libraries."""
    sources = [source, teacher.source] if teacher else [source]
    found = workers.call("checking kernels", partial(_failed_kernels, sources, dtype, vllm))
    # A kernel that fails on one worker is avoided on all, so that the ranks compute alike.
    failed = {operation: reason for own in found for operation, reason in own.items()}
    return workers.call("applying quirks", partial(_adapt, sources, dtype, vllm, failed))[0]


def _failed_kernels(
    sources: list[SourceModel], dtype: str, vllm: bool, worker: Worker
) -> dict[str, str]:
    """Gives the doctor's check to each Triton kernel that the models would use on this device."""
    platform, failed = worker.platform, {}
    compute_dtype = platform.compute_dtype(dtype)
    for operation in _adapt(sources, dtype, vllm, {}, worker).kernels:
        if (kernel := platform.kernel(operation, compute_dtype)).is_triton:
            check = check_kernel(operation, kernel, worker.device, compute_dtype, [CHECKED_TOKENS])
            if not check.passed:
                failed[operation] = f"the fused one failed its check ({check.details})"
    return failed


def _adapt(
    sources: list[SourceModel], dtype: str, vllm: bool, failed: dict[str, str], worker: Worker
) -> Adaptation:
    platform, policy = worker.platform, sources[0]
    by_name = {
        (source.family.name, quirk.name): quirk
        for source in sources
        for quirk in source.family.quirks_for(source.text_config)
        if quirk.applies(platform.name, platform.hardware())
        and (quirk.portable_kernels or (vllm and quirk.concerns_vllm and source is policy))
    }
    quirks = list(by_name.values())
    platform.avoid(
        failed
        | {
            op: f"the quirk {q.name} rules the fused one out"
            for q in quirks
            for op in q.portable_kernels
        }
    )
    kernels = {
        operation: platform.kernel(operation, platform.compute_dtype(dtype))
        for source in sources
        for operation in _operations(Dimensions.of(source.family, source.text_config), vllm)
    }
    return Adaptation(
        quirks,
        {operation: kernel.name for operation, kernel in kernels.items()},
        {op: kernel.slow_because for op, kernel in kernels.items() if kernel.slow_because},
    )


def _operations(model: Dimensions, vllm: bool) -> list[str]:
    is_used = {
        "attention": model.attention_layers,
        "convolution": model.convolution_state,
        "convolution step": model.convolution_state and not vllm,
        "delta rule": model.recurrent_state,
        "delta rule step": model.recurrent_state and not vllm,
        "experts": model.layer_experts,
        "gated norm": model.recurrent_state,
        "head": True,
        "norm": True,
        "permute": model.layer_experts,
        "rotary": model.attention_layers,
        "swiglu": True,
        "unpermute": model.layer_experts,
    }
    return [operation for operation in is_used if is_used[operation]]

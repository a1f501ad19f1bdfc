"""Points the CUDA calls in megatron-core 0.16 at the CPU. Only worker processes apply this."""

import contextlib
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

CPU = torch.device("cpu")


class _NoStream:
    """Stands in for a CUDA stream. A CPU runs in order, so there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., "_NoStream"]:
        return _NoStream


@cache
def redirect_megatron_to_cpu() -> None:
    from megatron.core.tensor_parallel import random

    replacements: list[tuple[Any, str, Any]] = [
        (torch.cuda, "current_device", lambda: CPU),
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (torch.cuda, "get_rng_state", torch.get_rng_state),
        (torch.cuda, "synchronize", lambda *args: None),
        (torch.cuda, "current_stream", _NoStream),
        (torch.cuda, "Stream", _NoStream),
        (torch.cuda, "stream", lambda stream: contextlib.nullcontext()),
        (torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor),
        (torch.Tensor, "type", _named_as_cuda(torch.Tensor.type)),
        (random, "_get_cuda_rng_state", lambda *args, **kwargs: torch.get_rng_state()),
        (random, "_set_cuda_rng_state", lambda state, *args, **kwargs: torch.set_rng_state(state)),
    ]
    # `with torch.device(...)` lists torch's factories at its first use, and must see the real ones.
    with torch.device("meta"):
        torch.empty(0)
    for name in ("tensor", "zeros", "ones", "empty", "empty_like"):
        replacements.append((torch, name, _on_cpu(getattr(torch, name))))
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(factory)
    def make(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = CPU
        return factory(*args, **kwargs)

    return make


def _named_as_cuda(type_of: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `Tensor.type` report CUDA names to Megatron, whose optimizers tell dtypes by them."""

    def named(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = type_of(tensor, *args, **kwargs)
        is_megatron = sys._getframe(1).f_globals["__name__"].startswith("megatron.")
        return (
            result.replace("torch.", "torch.cuda.")
            if is_megatron and isinstance(result, str)
            else result
        )

    return named

"""Defines Kernel, and lists the portable kernel of each operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from galley.platform.kernels.blocked_attention import BlockedAttention
from galley.platform.kernels.convolution import convolution_step, packed_convolution
from galley.platform.kernels.experts import permute, sequential_linear, unpermute
from galley.platform.kernels.head import ChunkedHead
from galley.platform.kernels.pointwise import gated_norm, rms_norm, rotary, swiglu
from galley.platform.kernels.recurrent import delta_rule_step, packed_delta_rule


@dataclass(frozen=True)
class Kernel:
    name: str
    function: Callable[..., Any]
    slow_because: str | None = None
    """Says why this portable kernel runs in place of a fused one, if it does."""
    is_triton: bool = False
    """True if Triton compiles it on the machine that runs it. A run then checks it as it starts."""


@dataclass(frozen=True)
class Missing:
    """Says why one of the platform's fused kernels cannot be used here."""

    reason: str


PORTABLE = {
    "attention": Kernel("portable, on blocks of segments", BlockedAttention()),
    "convolution": Kernel("portable, by gathering", packed_convolution),
    "convolution step": Kernel("portable", convolution_step),
    "delta rule": Kernel("portable, in chunks", packed_delta_rule),
    "delta rule step": Kernel("portable", delta_rule_step),
    "experts": Kernel("one product an expert", sequential_linear),
    "gated norm": Kernel("portable", gated_norm),
    "head": Kernel("portable, in chunks", ChunkedHead()),
    "norm": Kernel("portable", rms_norm),
    "permute": Kernel("portable, by sorting", permute),
    "rotary": Kernel("portable", rotary),
    "swiglu": Kernel("portable", swiglu),
    "unpermute": Kernel("portable, by gathering", unpermute),
}

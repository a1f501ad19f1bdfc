"""An operation's implementation, and the portable one of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from galley.platform.kernels.attention import blocked_attention
from galley.platform.kernels.experts import sequential_linear
from galley.platform.kernels.pointwise import rms_norm, rotary, swiglu
from galley.platform.kernels.recurrent import packed_convolution, packed_delta_rule


@dataclass(frozen=True)
class Kernel:
    name: str
    function: Callable[..., Any]
    slow_because: str | None = None
    """Set on a portable kernel that stands in for a fused one."""


@dataclass(frozen=True)
class Missing:
    """A fused kernel that the platform has, but cannot use here."""

    reason: str


PORTABLE = {
    "attention": Kernel("torch's attention on blocks of segments", blocked_attention),
    "convolution": Kernel("portable, by gathering", packed_convolution),
    "delta rule": Kernel("portable, in chunks", packed_delta_rule),
    "experts": Kernel("one product an expert", sequential_linear),
    "norm": Kernel("portable", rms_norm),
    "rotary": Kernel("portable", rotary),
    "swiglu": Kernel("portable", swiglu),
}

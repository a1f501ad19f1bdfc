"""Puts the hardware behind one interface. No other code asks which vendor it runs on."""

import os

from galley.errors import InputError, suggest
from galley.platform.ascend import AscendPlatform, require_torch_npu
from galley.platform.base import LOOPBACK, Network, Platform
from galley.platform.cpu import CpuPlatform
from galley.platform.cuda import CudaPlatform

__all__ = ["LOOPBACK", "PLATFORMS", "Network", "Platform", "detect_platform", "named_platform"]

# Ascend is tried first, since MindSpeed makes torch.cuda look available there.
PLATFORMS: dict[str, Platform] = {
    p.name: p for p in (AscendPlatform(), CudaPlatform(), CpuPlatform())
}


def named_platform() -> Platform | None:
    name = os.environ.get("GALLEY_PLATFORM")
    if name and name not in PLATFORMS:
        raise InputError(f"GALLEY_PLATFORM={name} is not supported. {suggest(name, PLATFORMS)}")
    return PLATFORMS[name] if name else None


def detect_platform() -> Platform:
    """Returns the platform that GALLEY_PLATFORM names, or else the first that has a device."""
    if not (named := named_platform()):
        return next(platform for platform in PLATFORMS.values() if platform.device_count())
    if isinstance(named, AscendPlatform):
        require_torch_npu()
    if not named.device_count():
        raise InputError(f"GALLEY_PLATFORM={named.name}, but torch finds no such device here.")
    return named

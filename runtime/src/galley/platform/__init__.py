"""The hardware, behind one interface. No other code asks which vendor it runs on."""

import os

from galley.errors import InputError, suggest
from galley.platform.base import Platform
from galley.platform.cpu import CpuPlatform
from galley.platform.cuda import CudaPlatform

__all__ = ["Platform", "detect_platform"]

PLATFORMS: dict[str, Platform] = {p.name: p for p in (CudaPlatform(), CpuPlatform())}


def detect_platform() -> Platform:
    """The platform that GALLEY_PLATFORM names, or else the first that has a device."""
    name = os.environ.get("GALLEY_PLATFORM")
    if not name:
        return next(platform for platform in PLATFORMS.values() if platform.device_count())
    if name not in PLATFORMS:
        raise InputError(f"GALLEY_PLATFORM={name} is not supported. {suggest(name, PLATFORMS)}")
    if not PLATFORMS[name].device_count():
        raise InputError(f"GALLEY_PLATFORM={name}, but torch finds no such device here.")
    return PLATFORMS[name]

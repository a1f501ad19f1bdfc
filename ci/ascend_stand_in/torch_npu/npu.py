"""torch.npu, for a node of 16 devices."""

import os
from types import SimpleNamespace

_device = None


def is_available():
    return device_count() > 0


def device_count():
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return 16 if visible is None else len([name for name in visible.split(",") if name])


def set_device(device):
    global _device
    if not 0 <= device < device_count():
        raise RuntimeError(f"There is no NPU {device}.")
    _device = device


def current_device():
    if _device is None:
        raise RuntimeError("No device was set, so every rank would take the first.")
    return _device


def set_compile_mode(jit_compile=False):
    if not isinstance(jit_compile, bool):
        raise TypeError("jit_compile is a bool.")


def get_soc_version():
    return int(os.environ.get("STAND_IN_SOC_VERSION", 253))


def get_device_name(device_name=None):
    return "stand-in NPU"


def get_device_properties(device_name=None):
    return SimpleNamespace(total_memory=61 * 2**30)


def max_memory_allocated(device=None):
    return 0


def synchronize(device=None): ...


def empty_cache(): ...


def ipc_collect(): ...

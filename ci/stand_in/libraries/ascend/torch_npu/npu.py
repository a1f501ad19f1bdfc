"""What torch.npu has of its own. The package adds the functions that it shares with torch.cuda."""

import os
from types import SimpleNamespace

import torch


def set_compile_mode(jit_compile=False):
    if not isinstance(jit_compile, bool):
        raise TypeError("jit_compile is a bool.")


def get_soc_version():
    return int(os.environ.get("STAND_IN_SOC_VERSION", 253))


def get_device_name(device_name=None):
    return "stand-in NPU"


def get_device_properties(device_name=None):
    return SimpleNamespace(total_memory=61 * 2**30)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]

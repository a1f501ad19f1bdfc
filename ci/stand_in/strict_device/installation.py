"""Turns the stand-in on, in every thread of this process."""

import atexit
import os
import threading

import torch

from strict_device.functions import Functions
from strict_device.generators import Generator
from strict_device.gradients import check_backward_passes
from strict_device.ipc import serve_ipc
from strict_device.memory import tag_storages
from strict_device.operators import Operators

_functions, _operators = Functions(), Operators()


def install(vendor: str) -> None:
    tag_storages()
    serve_ipc()
    check_backward_passes(_functions)
    torch.Generator = Generator
    if vendor == "cuda":
        from strict_device.cuda import serve_cuda

        serve_cuda()
    elif os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
        import torch_npu  # noqa: F401 - torch loads the real one in the same way

    _turn_on()
    atexit.register(_turn_off)
    run_thread = threading.Thread._bootstrap_inner

    def run_checked(thread: threading.Thread) -> None:  # torch's modes belong to a thread
        _turn_on()
        try:
            run_thread(thread)
        finally:
            _turn_off()

    threading.Thread._bootstrap_inner = run_checked


def _turn_on() -> None:
    torch._C._push_on_torch_function_stack(_functions)
    torch._C._push_on_torch_dispatch_stack(_operators)


def _turn_off() -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)

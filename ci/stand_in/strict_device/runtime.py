"""What torch.cuda and torch.npu have in common: devices, streams, events and the allocator."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch

from strict_device import memory
from strict_device.state import process, thread
from strict_device.waits import wait

DEVICES = 16


class Event:
    def __init__(self, *args, **kwargs) -> None: ...

    def record(self, stream=None) -> None: ...

    def wait(self, stream=None) -> None: ...

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        wait("synchronize")


class Stream(Event):
    """All work runs at once and in order, so streams need not wait for each other."""

    def wait_stream(self, stream) -> None: ...

    def wait_event(self, event) -> None: ...

    def record_event(self, event=None) -> Event:
        return event or Event()

    def is_capturing(self) -> bool:
        return thread.graph is not None

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error) -> None: ...


def set_device(device: torch.device | str | int) -> None:
    process.current_device = memory.named_place(device).index


@contextmanager
def on_device(device: torch.device | str | int | None) -> Iterator[None]:
    before = process.current_device
    if device is not None:
        set_device(device)
    try:
        yield
    finally:
        process.current_device = before


def peak_bytes() -> int:
    """Returns the process's resident memory, since that holds the device's tensors too."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def configure_allocator(settings: str) -> None:
    options = dict(option.partition(":")[::2] for option in settings.replace(" ", "").split(","))
    if "expandable_segments" in options:
        process.expandable_segments = options["expandable_segments"] == "True"


def serve_as(module: ModuleType) -> None:
    """Gives a module such as torch.cuda the functions that torch and Megatron call on it."""
    stream, generator = Stream(), torch.Generator()
    answers = {
        "is_available": lambda: process.visible_devices() > 0,
        "is_initialized": lambda: True,
        "device_count": lambda: process.visible_devices(),
        "current_device": lambda: process.current_device,
        "set_device": set_device,
        "device": on_device,
        "synchronize": lambda device=None: wait("synchronize"),
        "Event": Event,
        "Stream": Stream,
        "stream": lambda chosen: stream,
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "is_current_stream_capturing": stream.is_capturing,
        "max_memory_allocated": lambda device=None: peak_bytes(),
        "empty_cache": lambda: None,
        "ipc_collect": lambda: None,
        "_lazy_init": lambda: None,
        "_lazy_call": lambda call, **options: call(),
        "default_generators": (generator,) * DEVICES,
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "_is_in_bad_fork": lambda: False,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }
    vars(module).update(answers)
    module.random = SimpleNamespace(**answers)


def serve_accelerator() -> None:
    """Points torch's vendor-neutral functions at the device."""
    module = torch.get_device_module(process.device_type)
    torch.Tensor.record_stream = lambda tensor, stream: None
    vars(torch.accelerator).update(
        current_accelerator=lambda check_available=False: torch.device(process.device_type),
        current_device_index=module.current_device,
        current_stream=module.current_stream,
        device_count=module.device_count,
        device_index=on_device,
        is_available=module.is_available,
        synchronize=module.synchronize,
    )

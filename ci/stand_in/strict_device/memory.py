"""Where each tensor would live, kept as attributes of its storage so that all views agree."""

from collections.abc import Iterable

import torch
from torch import Tensor

from strict_device.state import Refused, process, require

HOST = torch.device("cpu")
Place = torch.device | None
"""None marks what torch's C++ made from another tensor's options, where no tag can be seen."""


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return getattr(tensor, "_local_tensor", tensor).untyped_storage()  # a DTensor wraps its shard


def place_of(tensor: Tensor) -> Place:
    return getattr(storage_of(tensor), "place", HOST)


def put(tensor: Tensor, place: Place) -> Tensor:
    storage = storage_of(tensor)
    storage.place, storage.is_expandable = place, process.expandable_segments
    return tensor


def pin(tensor: Tensor) -> Tensor:
    require(place_of(tensor) == HOST, "only host memory can be pinned")
    storage_of(tensor).pinned = True
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    return getattr(storage_of(tensor), "pinned", False)


def device(index: int | None = None) -> torch.device:
    """Returns the device of that number, or else the current one."""
    index = process.current_device if index is None else index
    require(0 <= index < process.visible_devices(), f"there is no device {index}")
    return torch.device(process.device_type, index)


def named_place(name: torch.device | str | int) -> Place:
    """Returns the place that a `device` argument means, or None for the meta device."""
    if isinstance(name, int):
        return device(name)
    named = torch.device(name)
    if named.type in ("cpu", "meta"):
        return HOST if named.type == "cpu" else None
    if named.type != process.device_type and named.type not in process.aliases:
        raise Refused(f"This host has no {named.type} device.")
    return device(named.index)


def require_resident(tensor: Tensor, user: str) -> None:
    if not storage_of(tensor).nbytes() and tensor.numel():
        raise Refused(f"Illegal memory access: {user} uses a tensor whose memory is offloaded.")


def require_on_device(name: str, tensors: list[Tensor]) -> None:
    """Refuses a tensor that the kernel or collective `name` could not read."""
    own = device()
    for tensor in tensors:
        if (place := place_of(tensor)) not in (own, None):
            raise Refused(f"{name} runs on {own}, and got a tensor on {place}.")
        require_resident(tensor, name)


def tag_storages() -> None:
    """Lets a storage report and save its device, and counts how often its memory has moved."""
    storage_class, resize = torch.UntypedStorage, torch.UntypedStorage.resize_
    real_device = torch._C.StorageBase.device

    def reported_device(storage):
        # torch's own Python asks too, while the stand-in is off, and must see the truth.
        place = getattr(storage, "place", None)
        is_on = torch._C._is_torch_function_mode_enabled()
        return place if is_on and place else real_device.__get__(storage)

    def counted_resize(storage, size):
        storage.moves += 1
        return resize(storage, size)

    def saved_location(storage):
        place = getattr(storage, "place", None)
        return str(place) if place not in (HOST, None) else None

    def loaded(storage, location):
        if not location.startswith(("cpu", "meta")):
            storage.place, storage.is_expandable = named_place(location), False
            return storage
        return None

    # Pickles and torch.save then hold the device, before torch's own rule for the CPU is asked.
    torch.serialization.register_package(0, saved_location, loaded)
    storage_class.moves, storage_class.resize_ = 0, counted_resize
    storage_class.device = property(reported_device)

"""Random generators that belong to a device."""

import torch

from strict_device.memory import HOST, named_place

_HostGenerator = torch.Generator


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """This takes the place of torch.Generator. It draws on the CPU, and reports its device."""

    def __new__(cls, device: torch.device | str = HOST):
        generator = super().__new__(cls)
        generator.place = named_place(device)
        return generator

    def __init__(self, device: torch.device | str = HOST) -> None: ...

    @property
    def device(self) -> torch.device:
        return self.place

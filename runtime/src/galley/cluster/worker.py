"""What one worker knows about itself, and how it finds the others."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from galley.plan.fit import Device
from galley.platform import Platform


@dataclass(frozen=True)
class Rendezvous:
    """Where the workers meet: a file if they are on one host, and otherwise a TCP server."""

    location: str
    port: int | None
    timeout: timedelta

    def store(self, purpose: str) -> Store:
        store: Store
        if self.port is None:
            store = FileStore(self.location, -1)
            store.set_timeout(self.timeout)
        else:
            store = TCPStore(self.location, self.port, timeout=self.timeout)
        return PrefixStore(purpose, store)


def serve_rendezvous(address: str) -> TCPStore:
    """Starts the TCP store on a socket of ours, since it would listen on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


@dataclass
class Worker:
    """A trainer's rank or a replica, as the tasks that run on it see it."""

    rank: int
    """Its number among the trainer's ranks, or among the replicas."""
    platform: Platform
    device: torch.device
    distributed: bool
    """True if torch.distributed joins this rank to its group."""
    rendezvous: Rendezvous | None = None
    objects: dict[str, Any] = field(default_factory=dict)
    """What stays on the worker between tasks, such as a model, by name."""

    def describe_device(self) -> Device:
        platform = self.platform
        name, memory = platform.device_name(), platform.total_memory_bytes()
        return Device(name, memory, platform.name == "cpu", platform.name)

    def peak_memory(self) -> int:
        return self.platform.peak_memory_bytes()


Task = Callable[[Worker], Any]

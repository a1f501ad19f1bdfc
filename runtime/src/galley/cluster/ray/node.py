"""The actor that holds one node's devices."""

import os
import threading
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import ray

from galley.cluster.host import Event, Host
from galley.cluster.ray.source_hash import source_hashes
from galley.cluster.serve import Launch
from galley.cluster.worker import Rendezvous, serve_rendezvous
from galley.plan.placement import WorkerSpec
from galley.platform import LOOPBACK, Network, Platform
from galley.platform.accelerator import Accelerator


class Node:
    def __init__(self) -> None:
        self._host: Host | None = None
        self._polling, self._scratch = threading.Lock(), TemporaryDirectory(prefix="galley-")
        if home := os.environ.pop("GALLEY_HOME", None):  # a head that we start has its own HOME
            os.environ["HOME"] = home

    def identity(self) -> tuple[str, str]:
        return ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()

    def source_hashes(self) -> dict[str, str]:
        return source_hashes()

    def unseen(self, files: Sequence[Path]) -> list[Path]:
        return [file for file in files if not os.access(file, os.R_OK)]

    def open_rendezvous(self, address: str, patience: timedelta) -> Rendezvous:
        if address == LOOPBACK.address:  # a server would ask the DNS about each client
            return Rendezvous(f"{self._scratch.name}/store", None, patience)
        self._store = serve_rendezvous(address)
        return Rendezvous(address, self._store.port, patience)

    def start(self, launch: Launch, node: int, rendezvous: Rendezvous, address: str) -> None:
        _sort_visible_devices(launch.platform)
        self._host = Host(launch, node, rendezvous, _network_of(address))

    def send(self, tasks: Mapping[WorkerSpec, bytes]) -> None:
        if self._host:
            self._host.send(tasks)

    def poll(self, seconds: float) -> list[Event]:
        with self._polling:
            return self._host.poll(seconds) if self._host else []

    def close(self, idle: bool) -> None:
        host, self._host = self._host, None
        with self._polling:
            if host:
                host.close(idle=idle)
        self._scratch.cleanup()


def _sort_visible_devices(platform: Platform) -> None:
    """Ray lists an actor's devices in any order, and CANN finds none unless they ascend."""
    if isinstance(platform, Accelerator):
        variable = platform.visible_devices_variable
        if listed := os.environ.get(variable):
            # Sorting by length first puts numbers in order, and also takes UUIDs.
            os.environ[variable] = ",".join(sorted(listed.split(","), key=lambda n: (len(n), n)))


def _network_of(address: str) -> Network:
    """Left alone, collectives go by the host's name, which often leads to loopback."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return Network(address, interface)
    return Network(address, LOOPBACK.interface if address.startswith("127.") else None)

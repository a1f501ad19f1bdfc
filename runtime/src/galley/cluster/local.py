"""The `local` launcher: every process on this host."""

from collections.abc import Mapping
from tempfile import TemporaryDirectory

from galley.cluster.host import Event, Host
from galley.cluster.hosted import HostedFleet
from galley.cluster.serve import Launch
from galley.cluster.worker import Rendezvous
from galley.plan.placement import WorkerSpec
from galley.platform import LOOPBACK


class LocalFleet(HostedFleet):
    def __init__(self, launch: Launch, timeout_seconds: float) -> None:
        super().__init__(launch, timeout_seconds)
        self._scratch = TemporaryDirectory(prefix="galley-")
        rendezvous = Rendezvous(f"{self._scratch.name}/store", None, self._patience)
        self._host = Host(launch, 0, rendezvous, LOOPBACK)

    def close(self) -> None:
        self._host.close(idle=not self._busy)
        self._scratch.cleanup()

    def _send(self, tasks: Mapping[WorkerSpec, bytes]) -> None:
        self._host.send(tasks)

    def _poll(self, seconds: float) -> list[Event]:
        return self._host.poll(seconds)

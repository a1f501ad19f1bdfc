"""The broadcast from the trainer's first rank to the replicas, where they have own devices."""

from dataclasses import dataclass

from torch import Tensor

from galley.cluster.worker import Rendezvous
from galley.platform import Platform


@dataclass(frozen=True)
class BroadcastPlan:
    rendezvous: Rendezvous
    members: int
    first_member: int
    """The sender is 0; a replica's workers count from here."""


class BroadcastGroup:
    def __init__(self, platform: Platform, plan: BroadcastPlan, worker: int = 0) -> None:
        store, timeout = plan.rendezvous.store("sync"), plan.rendezvous.timeout
        self._group = platform.side_group(store, plan.first_member + worker, plan.members, timeout)

    def broadcast(self, buffer: Tensor) -> None:
        self._group.broadcast(buffer, 0).wait()

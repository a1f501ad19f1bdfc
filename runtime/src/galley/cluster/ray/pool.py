"""A job's processes on the nodes of a Ray cluster."""

import ipaddress
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from galley.cluster.host import SHUTDOWN_SECONDS, Event
from galley.cluster.hosted import HostedFleet
from galley.cluster.ray.connection import as_ray_options, devices_by_node
from galley.cluster.ray.node import Node
from galley.cluster.ray.source_hash import source_hashes
from galley.cluster.serve import Kind, Launch
from galley.errors import InputError, RunError
from galley.plan.placement import WorkerSpec
from galley.platform import LOOPBACK
from galley.recipe import schema

logger = logging.getLogger(__name__)

POLL_SECONDS, QUIET_WAIT_SECONDS, NODE_START_SECONDS = 1.0, 10.0, 600.0
# A network filesystem may take a moment to show a new file.
SHARED_FILE_SECONDS = 10.0


class RayFleet(HostedFleet):
    cause_seconds = 3.0

    def __init__(
        self, launch: Launch, cluster: schema.Cluster, shared: Sequence[Path], session: ExitStack
    ) -> None:
        """Every node must see the `shared` files. Closing the fleet closes the `session`."""
        super().__init__(launch, 60 * cluster.timeout_minutes)
        self._session = session
        self._nodes: list[Any] = []
        self._polls: dict[Any, int] = {}
        try:
            self._reserve(cluster)
            self._check_source()
            self._probe(shared)
            self._start(launch)
        except RayError as error:
            self.close()
            raise RunError(
                f"A node could not start. Does each have the driver's version of Galley?\n{error}"
            ) from None
        except BaseException:
            self.close()
            raise

    def describe(self) -> str:
        places = []
        for node, address in enumerate(self._addresses):
            ranks = [s.number for s in self.slots if s.node == node and s.role == "rank"]
            places.append(f"{address} ({f'ranks {ranks[0]}-{ranks[-1]}' if ranks else 'sampler'})")
        return f"{self.platform.name} at {', '.join(places)}"

    def close(self) -> None:
        nodes, self._nodes = self._nodes, []
        if nodes:
            with suppress(RayError):
                closing = [node.close.remote(not self._busy) for node in nodes]
                ray.wait(closing, num_returns=len(nodes), timeout=2 * SHUTDOWN_SECONDS)
        for node in nodes:
            ray.kill(node)
        self._polls.clear()
        self._session.close()

    def _reserve(self, cluster: schema.Cluster) -> None:
        resource, count = self.platform.ray_resource, cluster.devices_per_node
        group = ray.util.placement_group([{resource: count}] * cluster.nodes, "STRICT_SPREAD")
        self._session.callback(ray.util.remove_placement_group, group)
        limit = 60 * cluster.wait_minutes
        if not group.wait(min(limit, QUIET_WAIT_SECONDS)):
            logger.warning("Waiting for devices. %s", self._shortage(cluster))
            if limit <= QUIET_WAIT_SECONDS or not group.wait(limit - QUIET_WAIT_SECONDS):
                raise InputError(
                    f"The Ray cluster had no room within cluster.wait_minutes="
                    f"{cluster.wait_minutes:g}. {self._shortage(cluster)}"
                )
        actor: Any = ray.remote(**as_ray_options({resource: count}))(Node)
        self._nodes = [
            actor.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                max_concurrency=3,  # a poll is always under way
            ).remote()
            for bundle in range(cluster.nodes)
        ]
        identities = self._ask([node.identity.remote() for node in self._nodes])
        # By address, so that the same nodes get the same ranks whatever order Ray chose.
        order = sorted(range(cluster.nodes), key=lambda node: _sort_key(*identities[node]))
        self._nodes = [self._nodes[node] for node in order]
        self._addresses = [identities[node][0] for node in order]

    def _shortage(self, cluster: schema.Cluster) -> str:
        resource = self.platform.ray_resource
        nodes = sorted(devices_by_node(self.platform).values())
        present = ", ".join(f"{count} at {address}" for address, count in nodes)
        return (
            f"Needed: {cluster.nodes} x {cluster.devices_per_node} {resource} (cluster.nodes x "
            f"cluster.devices_per_node). There: {present}; "
            f"{ray.available_resources().get(resource, 0):g} free in all."
        )

    def _check_source(self) -> None:
        """Refuses nodes whose ranks would run other code than the driver's."""
        theirs = self._ask([node.source_hashes.remote() for node in self._nodes])
        ours = source_hashes()
        if lines := "".join(
            f"\n  {address} has {module} {found}, and the driver has {ours[module]}"
            for address, hashes in zip(self._addresses, theirs, strict=True)
            for module, found in hashes.items()
            if ours.get(module, found) != found  # a family that the job does not use may be absent
        ):
            raise InputError(
                f"The nodes must run the same source as the driver, and its hash differs.{lines}\n"
                "Use one image, or install the same commit, on every node."
            )

    def _probe(self, shared: Sequence[Path]) -> None:
        deadline = time.monotonic() + SHARED_FILE_SECONDS
        while any(unseen := self._ask([node.unseen.remote(shared) for node in self._nodes])):
            if time.monotonic() > deadline:
                lines = "".join(
                    f"\n  {address} does not see {file.parent}"
                    for address, files in zip(self._addresses, unseen, strict=True)
                    for file in files
                )
                raise InputError(
                    "The run folder and the model must be on a filesystem that all nodes share, "
                    f"at one path.{lines}\nSet run.dir, and model.path or HF_HOME."
                )
            time.sleep(1)

    def _start(self, launch: Launch) -> None:
        addresses = self._addresses if len(self._nodes) > 1 else [LOOPBACK.address]
        (rendezvous,) = self._ask(
            [self._nodes[0].open_rendezvous.remote(addresses[0], self._patience)]
        )
        self._ask(
            [
                node.start.remote(launch, number, rendezvous, address)
                for number, (node, address) in enumerate(zip(self._nodes, addresses, strict=True))
            ]
        )
        self._polls = {node.poll.remote(POLL_SECONDS): n for n, node in enumerate(self._nodes)}

    def _ask(self, calls: list[Any]) -> list[Any]:
        try:
            return ray.get(calls, timeout=NODE_START_SECONDS)
        except GetTimeoutError:
            raise RunError(f"A node did not answer within {NODE_START_SECONDS:g} s.") from None

    def _send(self, tasks: Mapping[WorkerSpec, bytes]) -> None:
        for number in {slot.node for slot in tasks}:
            self._nodes[number].send.remote({s: t for s, t in tasks.items() if s.node == number})

    def _poll(self, seconds: float) -> list[Event]:
        events: list[Event] = []
        for answer in ray.wait(list(self._polls), timeout=seconds)[0]:
            number = self._polls.pop(answer)
            try:
                events += ray.get(answer)
            except RayError as error:
                lost = "was lost" if isinstance(error, RayActorError) else f"failed: {error}"
                cause = f"when the node {self._addresses[number]} {lost}".encode()
                events += [Event(s, Kind.DIED, cause) for s in self.slots if s.node == number]
            else:
                self._polls[self._nodes[number].poll.remote(POLL_SECONDS)] = number
        return events


def _sort_key(address: str, node_id: str) -> tuple[bytes, str]:
    try:
        return ipaddress.ip_address(address).packed, node_id
    except ValueError:
        return address.encode(), node_id

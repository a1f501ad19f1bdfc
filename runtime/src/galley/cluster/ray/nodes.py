"""Reserves a run's nodes in a placement group, and checks that they can run it."""

import ipaddress
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from galley.cluster.ray.actors import Node
from galley.cluster.ray.connection import as_ray_options, devices_by_node
from galley.cluster.ray.source_hash import source_hashes
from galley.errors import InputError, RunError
from galley.platform import Platform
from galley.recipe import schema

logger = logging.getLogger(__name__)

QUIET_WAIT_SECONDS, START_SECONDS = 10.0, 600.0
# A network filesystem may take a moment to show a new file.
SHARED_FILE_SECONDS = 10.0


@dataclass(frozen=True)
class ReservedNode:
    """The driver reaches one node of the run, and places actors on it, through this."""

    actor: Any
    address: str
    bundle: PlacementGroupSchedulingStrategy


def reserve(
    group: PlacementGroup, platform: Platform, cluster: schema.Cluster
) -> list[ReservedNode]:
    """Waits for the placement group, and starts a `Node` actor in each of its bundles.

    The nodes are returned in the order of their addresses, so that the same nodes get the same
    ranks whatever order Ray chose.
    """
    limit = 60 * cluster.wait_minutes
    if not group.wait(min(limit, QUIET_WAIT_SECONDS)):
        logger.warning("Waiting for devices. %s", _shortage(platform, cluster))
        if limit <= QUIET_WAIT_SECONDS or not group.wait(limit - QUIET_WAIT_SECONDS):
            raise InputError(
                f"The Ray cluster had no room within cluster.wait_minutes="
                f"{cluster.wait_minutes:g}. {_shortage(platform, cluster)}"
            )
    options = as_ray_options({platform.ray_resource: cluster.devices_per_node})
    # A call waits for each worker's exit, and a device has at most a rank and a replica.
    options["max_concurrency"] = 2 * cluster.devices_per_node + 1
    node_class: Any = ray.remote(**options)(Node)
    bundles = [PlacementGroupSchedulingStrategy(group, n) for n in range(cluster.nodes)]
    actors = [node_class.options(scheduling_strategy=bundle).remote() for bundle in bundles]
    identities = answers([actor.identity.remote() for actor in actors])
    order = sorted(range(cluster.nodes), key=lambda n: _sort_key(*identities[n]))
    return [ReservedNode(actors[n], identities[n][0], bundles[n]) for n in order]


def check_source(nodes: Sequence[ReservedNode]) -> None:
    """Refuses nodes whose ranks would run other code than the driver's."""
    theirs = answers([node.actor.source_hashes.remote() for node in nodes])
    ours = source_hashes()
    if differences := "".join(
        f"\n  {node.address} has {module} {found}, and the driver has {ours[module]}"
        for node, hashes in zip(nodes, theirs, strict=True)
        for module, found in hashes.items()
        if ours.get(module, found) != found  # a family that the run does not use may be absent
    ):
        raise InputError(
            "The nodes must run the same source as the driver, and its hash differs."
            f"{differences}\nUse one image, or install the same commit, on every node."
        )


def check_shared(nodes: Sequence[ReservedNode], shared: Sequence[Path]) -> None:
    """Refuses nodes that cannot read these files."""
    deadline = time.monotonic() + SHARED_FILE_SECONDS
    while any(unreadable := answers([node.actor.unreadable.remote(shared) for node in nodes])):
        if time.monotonic() > deadline:
            missing = "".join(
                f"\n  {node.address} does not see {file.parent}"
                for node, files in zip(nodes, unreadable, strict=True)
                for file in files
            )
            raise InputError(
                "The run folder and the model must be on a filesystem that all nodes share, "
                f"at one path.{missing}\nSet run.dir, and model.path or HF_HOME."
            )
        time.sleep(1)


def answers(calls: list[Any]) -> list[Any]:
    """Waits for the results of calls to actors that are starting."""
    try:
        return ray.get(calls, timeout=START_SECONDS)
    except GetTimeoutError:
        raise RunError(f"A node did not answer within {START_SECONDS:g} s.") from None


def _shortage(platform: Platform, cluster: schema.Cluster) -> str:
    resource = platform.ray_resource
    nodes = sorted(devices_by_node(platform).values())
    present = ", ".join(f"{count} at {address}" for address, count in nodes)
    return (
        f"Needed: {cluster.nodes} x {cluster.devices_per_node} {resource} (cluster.nodes x "
        f"cluster.devices_per_node). There: {present}; "
        f"{ray.available_resources().get(resource, 0):g} free in all."
    )


def _sort_key(address: str, node_id: str) -> tuple[bytes, str]:
    try:
        return ipaddress.ip_address(address).packed, node_id
    except ValueError:
        return address.encode(), node_id

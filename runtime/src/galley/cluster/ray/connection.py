"""The connection to a Ray cluster: a running one, or a private one on loopback."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray._private import ray_constants
from ray.exceptions import RayError

from galley.environment import environment
from galley.errors import InputError
from galley.platform import PLATFORMS, Platform, named_platform

OBJECT_STORE_BYTES = 2**30


@contextmanager
def attached(address: str) -> Iterator[None]:
    if ray.is_initialized():  # the user's own connection stays open
        yield
        return
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, RayError) as error:
        raise InputError(f"The Ray cluster at {address} cannot be joined: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def private(platform: Platform, devices: int) -> Iterator[None]:
    if ray.is_initialized():
        raise InputError("This needs a Ray cluster of its own. Call ray.shutdown() first.")
    # Under /tmp, since the paths of Ray's sockets may have only 107 bytes.
    with TemporaryDirectory(prefix="galley-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        # Without this file in HOME, a head asks the cloud metadata addresses where it runs.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": scratch,
            "GALLEY_HOME": os.environ.get("HOME", scratch),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which means loopback only
            **_token_variables(),
        }
        # This process read the last variable when it imported Ray.
        spans_hosts, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            with environment(variables):
                ray.init(
                    "local",
                    **as_ray_options({"CPU": 1, platform.ray_resource: devices}),
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _temp_dir=scratch,
                )
            yield
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = spans_hosts


def as_ray_options(amounts: dict[str, int]) -> dict[str, Any]:
    """Ray has arguments of their own for two resources."""
    others = {name: amount for name, amount in amounts.items() if name not in ("CPU", "GPU")}
    return {
        "num_cpus": amounts.get("CPU", 0),
        "num_gpus": amounts.get("GPU", 0),
        "resources": others,
    }


@cache
def _token_variables() -> dict[str, str]:
    """The user's token or a new one, and always the same: a process keeps the first it reads."""
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return {}
    if (stored := Path.home() / ".ray/auth_token").is_file():
        return {"RAY_AUTH_TOKEN_PATH": str(stored)}
    return {"RAY_AUTH_TOKEN": secrets.token_hex()}


def cluster_platform() -> Platform:
    """By what the nodes declare, since the driver's own node may have no device."""
    declared = ray.cluster_resources()
    found = (platform for platform in PLATFORMS.values() if declared.get(platform.ray_resource))
    return named_platform() or next(found, PLATFORMS["cpu"])


def devices_by_node(platform: Platform) -> dict[str, tuple[str, int]]:
    """The address and device count of each live node, by its id."""
    return {
        node["NodeID"]: (
            node["NodeManagerAddress"],
            int(node["Resources"].get(platform.ray_resource, 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    }

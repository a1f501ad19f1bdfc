"""Whether there is a running Ray cluster to attach to. This imports no Ray."""

import os
import socket
import sys
from pathlib import Path

from galley.errors import InputError

CONNECT_SECONDS = 10.0


def running_cluster() -> str | None:
    """That of this process, of RAY_ADDRESS, or of `ray start` here; never another run's own."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    named = os.environ.get("RAY_ADDRESS", "")
    if named == "local":
        return None
    if "://" in named:
        raise InputError(
            f"RAY_ADDRESS={named} leads to a cluster from outside. Send the recipe there with "
            "'galley submit', or on one of its nodes set RAY_ADDRESS to the head's host:port."
        )
    address = _started_here() if named in ("", "auto") else named
    if address and _answers(address):
        return address
    if named:
        raise InputError(f"No Ray cluster answers at RAY_ADDRESS={named}.")
    return None


def _started_here() -> str | None:
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        return Path(folder, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return None


def _answers(address: str) -> bool:
    """Ray itself would try for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True

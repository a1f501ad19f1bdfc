"""Gives each accelerator rank its share of the node's cores, for the work it does on the host."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from galley.platform import Platform

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def set_rank_threads(platform: Platform, devices_on_node: int) -> None:
    """Overrides OMP_NUM_THREADS=1, which Ray and some images set. Any other value is the user's."""
    if platform.name != "cpu" and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        torch.set_num_threads(max(1, usable_cores() // devices_on_node))


def usable_cores() -> int:
    """Returns the cores in this process's affinity, or its container's CPU limit if lower."""
    return min([len(os.sched_getaffinity(0)), *_cpu_limits()])


def _cpu_limits() -> Iterator[int]:
    """Yields the CPU limit of this process's cgroup and of each one above it, in v1 and v2."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        root = CGROUPS / "cpu" if controllers else CGROUPS
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (Path(group), *Path(group).parents):
            folder = root / level.relative_to("/")
            # A container sees only some levels, and one without a limit has "max" or -1.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield quota // period

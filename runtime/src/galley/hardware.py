"""Named kinds of node, as data: what a scheduler calls their devices, and what they hold."""

from dataclasses import dataclass

from galley.errors import InputError, suggest


@dataclass(frozen=True, kw_only=True)
class Hardware:
    platform: str
    memory_gib: float
    """Of one device, as its runtime reports it."""
    devices_per_node: int
    """In the usual node."""
    ray_resource: str
    kubernetes_resource: str
    slurm_resource: str
    host_paths: tuple[str, ...] = ()
    """What a container needs of its host, besides the devices."""


def _nvidia(memory_gib: float) -> Hardware:
    return Hardware(
        platform="cuda",
        memory_gib=memory_gib,
        devices_per_node=8,
        ray_resource="GPU",
        kubernetes_resource="nvidia.com/gpu",
        slurm_resource="gpu",
    )


def _ascend(devices_per_node: int) -> Hardware:
    return Hardware(
        platform="ascend",
        memory_gib=61,
        devices_per_node=devices_per_node,
        ray_resource="NPU",
        kubernetes_resource="huawei.com/Ascend910",
        slurm_resource="npu",
        host_paths=("/usr/local/Ascend/driver",),
    )


DEFAULT_HARDWARE = "h100"
HARDWARE = {
    "h100": _nvidia(79),
    "h200": _nvidia(139),
    "a100": _nvidia(79),
    "ascend-a2": _ascend(8),
    "ascend-a3": _ascend(16),  # eight cards of two dies
}


def hardware_named(name: str) -> Hardware:
    if name.lower() not in HARDWARE:
        raise InputError(f"There is no hardware '{name}'. {suggest(name.lower(), HARDWARE)}")
    return HARDWARE[name.lower()]

"""Starts the worker group that a trainer's settings need."""

from galley.cluster.group import WorkerGroup
from galley.cluster.in_process import InProcessGroup
from galley.cluster.local import LocalGroup
from galley.errors import InputError, require_extra
from galley.model.source import SourceModel
from galley.platform import Platform
from galley.recipe import schema

PRELOAD = (
    "galley.trainer.driver",
    "galley.trainer.fsdp.backend",
    "galley.rollout.builtin.sampler",
    "torch._dynamo",
)


def start_workers(
    platform: Platform, settings: schema.Trainer, cluster: schema.Cluster, source: SourceModel
) -> WorkerGroup:
    devices = cluster.devices
    if settings.backend == "megatron":
        require_extra("megatron", "megatron", "trainer.backend=megatron")
    if not platform.holds(devices):
        raise InputError(
            f"The recipe needs {devices} devices, and this host has {platform.device_count()}. "
            "'--rehearse' runs it on the CPU."
        )
    # Megatron keeps global state, and FSDP2's offload needs a process group.
    if devices == 1 and settings.backend == "fsdp" and not settings.offload_params:
        return InProcessGroup(platform)
    kind = source.config["model_type"].removesuffix("_text")
    model_code = f"transformers.models.{kind}.modeling_{kind}"
    return LocalGroup(
        platform,
        devices,
        60 * cluster.timeout_minutes,
        [*PRELOAD, model_code, "galley.trainer.megatron.backend"],
    )

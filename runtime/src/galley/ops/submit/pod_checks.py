"""Finds what a job would lack in its pods: a lasting run folder, its local files, and RDMA."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from galley.errors import InputError
from galley.ops.submit.bundle import Bundle
from galley.ops.submit.pod import SHARED, Pod
from galley.ops.submit.site import Site
from galley.recipe import Recipe
from galley.recipe.hub_names import is_hub_model
from galley.recipe.overlays import leaves
from galley.recipe.paths import SCRIPT_ENDINGS

# These kinds of volume end with their pod, or cannot be written.
TRANSIENT_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "image"}
RDMA_DEVICES = "/dev/infiniband"


def check_run_dir(job: Bundle, pod: Pod) -> None:
    mount, volume = _mount_of(str(job.run_dir), pod)
    if not volume or volume.keys() & TRANSIENT_VOLUMES or mount.get("readOnly"):
        problem = "is mounted read-only" if mount.get("readOnly") else "would vanish with its pod"
        raise InputError(
            f"run.dir {job.run_dir} {problem}. Give a relative one, or one under {SHARED}, where "
            "the volume claim is mounted, or on a lasting volume of --pod-patch."
        )


def pod_warnings(job: Bundle, site: Site, pod: Pod) -> Iterator[str]:
    for key, path in dict.fromkeys(_local_paths(job.recipe)):
        if not _is_provided(path, pod):
            yield (
                f"{key} is the local path {path}, which the pods will not have unless the image "
                f"holds it. Name a copy under {SHARED}, or mount it with --pod-patch."
            )
    nodes = job.recipe.cluster.nodes
    if nodes > 1 and site.hardware.needs_rdma_resource and not _asks_for_rdma(pod, site):
        yield (
            f"the pods ask for no RDMA device, so collectives between the {nodes} nodes will use "
            "TCP. Give the cluster's resource as --rdma-resource, as in rdma/ib."
        )


def _local_paths(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yields each key that names a file or folder. Loading made those that exist absolute."""
    for key, owner in (("model.path", recipe), ("algorithm.teacher", recipe.for_teacher)):
        if owner and not is_hub_model(owner.model.path):
            yield key, owner.model.path
    if recipe.lora.path:
        yield "lora.path", recipe.lora.path
    yield from recipe.data.local_paths
    # These are free-form, so only a text that names something on this host counts as a path.
    terms = (term for reward in recipe.rewards for term in reward.terms)
    arguments = {f"the reward {term.label}'s ": term.arguments for term in terms}
    arguments["rollout.vllm_arguments."] = recipe.rollout.vllm_arguments
    for prefix, tree in arguments.items():
        for key, value in leaves(tree, prefix):
            if _is_local_path(value):
                yield key, value
    for command in (server for server in recipe.agent.mcp_servers if isinstance(server, list)):
        for word in command:
            value = word.rpartition("=")[2]
            if _is_local_path(value) and not word.endswith(SCRIPT_ENDINGS):  # see Bundle.warnings
                yield "a word of agent.mcp_servers", value


def _is_local_path(value: Any) -> bool:
    is_path = isinstance(value, str) and value.strip("./") and set(value) & set("./")
    return bool(is_path) and os.path.exists(value)  # noqa: PTH110 - Path raises on a long text


def _is_provided(path: str, pod: Pod) -> bool:
    _, volume = _mount_of(path, pod)
    if "emptyDir" not in volume:
        return bool(volume)
    others = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"][1:])
    return any(m["name"] == volume["name"] for c in others for m in c.get("volumeMounts", ()))


def _mount_of(path: str, pod: Pod) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the innermost mount that holds the path, and its volume; or two empty mappings."""
    target = Path(os.path.normpath(path))
    mounts = pod["spec"]["containers"][0].get("volumeMounts", ())
    if not (holding := [mount for mount in mounts if target.is_relative_to(mount["mountPath"])]):
        return {}, {}
    mount = max(holding, key=lambda mount: len(Path(mount["mountPath"]).parts))
    return mount, next(v for v in pod["spec"]["volumes"] if v["name"] == mount["name"])


def _asks_for_rdma(pod: Pod, site: Site) -> bool:
    """True if the pod has RDMA. Resource names vary, so any device but the accelerator counts."""
    resources = pod["spec"]["containers"][0]["resources"]
    devices = [name for name in resources["limits"] if "/" in name and name != site.device_resource]
    return bool(devices or resources.get("claims")) or _is_provided(RDMA_DEVICES, pod)

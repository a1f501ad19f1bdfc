"""A RayJob for KubeRay, with the ConfigMap that holds its recipe."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from galley.errors import InputError
from galley.hardware import Hardware
from galley.recipe.files import dump_yaml
from galley.submit.bundle import RECIPE_FILE, Bundle

SHARED, JOB_FOLDER = Path("/shared"), "/etc/galley"
CPUS_A_DEVICE, MEMORY_GIB_A_DEVICE, SHARED_MEMORY_GIB_A_DEVICE = 8, 96, 8
RAY_VERSION = "2.61.0"  # as in the images; KubeRay reads it to see that tokens are supported
KEPT_SECONDS = 600
CONFIG_MAP_BYTES = 2**20
BOOTSTRAP = "ray_bootstrap_config.yaml"


@dataclass(frozen=True)
class Site:
    """What belongs to the Kubernetes cluster, and not to the recipe."""

    hardware: Hardware
    image: str
    volume_claim: str
    secret: str
    device_resource: str | None
    deadline_minutes: int


def ray_job(job: Bundle, site: Site) -> str:
    job.check_fits(site.hardware)
    if not job.run_dir.is_relative_to(SHARED):
        raise InputError(
            f"run.dir {job.run_dir} would vanish with its pod. Give a relative one, or one under "
            f"{SHARED}, where the volume claim is mounted."
        )
    if sum(len(text.encode()) for text in job.files.values()) > CONFIG_MAP_BYTES:
        raise InputError("The reward's code is over a ConfigMap's 1 MiB. Install it in the image.")
    metadata = {"name": job.name, "labels": {"app.kubernetes.io/name": "galley"}}
    files = {f"file-{number}": text for number, text in enumerate(job.files.values())}
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata,
        # With this file in HOME, a head does not ask the cloud metadata addresses where it runs.
        "data": files | {BOOTSTRAP: "{}"},
    }
    # The head is the first node: the driver needs a share of a large host anyway.
    cluster: dict[str, Any] = {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},  # KubeRay makes the token, in a Secret of its own
        "headGroupSpec": _group(job, site),
    }
    if others := job.recipe.cluster.nodes - 1:
        counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), others)
        cluster["workerGroupSpecs"] = [{"groupName": "nodes", **counts, **_group(job, site)}]
    manifest = {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": metadata,
        "spec": {
            "entrypoint": f"python -m galley train {JOB_FOLDER}/{RECIPE_FILE}",
            "activeDeadlineSeconds": 60 * site.deadline_minutes,
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "rayClusterSpec": cluster,
        },
    }
    return "---\n".join(map(dump_yaml, (config_map, manifest)))


def _group(job: Bundle, site: Site) -> dict[str, Any]:
    hardware, devices = site.hardware, job.recipe.cluster.devices_per_node
    resources = {
        site.device_resource or hardware.kubernetes_resource: devices,
        "cpu": CPUS_A_DEVICE * devices,
        "memory": f"{MEMORY_GIB_A_DEVICE * devices}Gi",
    }
    variables = {
        "GALLEY_PLATFORM": hardware.platform,
        "HF_HOME": str(SHARED / "huggingface"),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    paths = [{"key": f"file-{number}", "path": path} for number, path in enumerate(job.files)]
    memory = {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_GIB_A_DEVICE * devices}Gi"}
    mounted: list[tuple[dict[str, Any], dict[str, Any]]] = [
        ({"mountPath": str(SHARED)}, {"persistentVolumeClaim": {"claimName": site.volume_claim}}),
        ({"mountPath": "/dev/shm"}, {"emptyDir": memory}),
        ({"mountPath": JOB_FOLDER}, {"configMap": {"name": job.name, "items": paths}}),
        (
            {"mountPath": f"/root/{BOOTSTRAP}", "subPath": BOOTSTRAP},
            {"configMap": {"name": job.name}},
        ),
        *(
            ({"mountPath": p, "readOnly": True}, {"hostPath": {"path": p}})
            for p in hardware.host_paths
        ),
    ]
    container = {
        "name": "ray",
        "image": site.image,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "envFrom": [{"secretRef": {"name": site.secret, "optional": True}}],
        "resources": {"limits": resources, "requests": resources},
        "volumeMounts": [{"name": f"volume-{n}", **mount} for n, (mount, _) in enumerate(mounted)],
    }
    volumes = [{"name": f"volume-{n}", **volume} for n, (_, volume) in enumerate(mounted)]
    # KubeRay puts these into a shell command as they are.
    custom = json.dumps(json.dumps({hardware.ray_resource: devices}))
    declared = (
        {"num-gpus": str(devices)} if hardware.ray_resource == "GPU" else {"resources": custom}
    )
    return {
        "rayStartParams": declared,
        "template": {"spec": {"containers": [container], "volumes": volumes}},
    }

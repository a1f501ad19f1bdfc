"""Renders a RayJob for KubeRay, with the ConfigMap that holds its recipe."""

import json
import re
from collections.abc import Callable
from typing import Any

from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from galley.errors import InputError
from galley.ops.submit.bundle import RECIPE_FILE, Bundle
from galley.ops.submit.pod import BOOTSTRAP, JOB_FOLDER, node_pod, submitter_pod
from galley.ops.submit.pod_checks import check_run_dir, pod_warnings
from galley.ops.submit.site import Site
from galley.recipe.files import dump_yaml

# This matches the images. KubeRay checks it for tokens (2.52) and /api/healthz (2.53).
RAY_VERSION = "2.61.0"
KEPT_SECONDS = 600
CONFIG_MAP_BYTES = 2**20
# kubectl reads YAML 1.1, which has more ways to write a boolean or a number than dump_yaml knows.
NOT_TEXT_IN_KUBECTL = re.compile(r"(?i)y|n|yes|no|on|off|[-+.]?\d\S*")


def ray_job(job: Bundle, site: Site, warn: Callable[[str], None]) -> str:
    job.check_fits(site.hardware)
    if sum(len(text.encode()) for text in job.files.values()) > CONFIG_MAP_BYTES:
        raise InputError(
            "The code of the rewards and the agent, with the recipe and any chat template, is over "
            "a ConfigMap's 1 MiB. Install the code in the image."
        )
    pod = node_pod(job, site)
    check_run_dir(job, pod)
    for warning in pod_warnings(job, site, pod):
        warn(warning)
    metadata = {"name": job.name, "labels": {"app.kubernetes.io/name": "galley"}}
    files = {f"file-{number}": text for number, text in enumerate(job.files.values())}
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata,
        # With this file in HOME, a head does not ask the cloud metadata addresses where it runs.
        "data": files | {BOOTSTRAP: "{}"},
    }
    group = {"rayStartParams": _declared_devices(job, site), "template": pod}
    # The head is the first node: the driver needs a share of a large host anyway.
    cluster: dict[str, Any] = {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},  # KubeRay makes the token, in a Secret of its own
        "headGroupSpec": group,
    }
    if others := job.recipe.cluster.nodes - 1:
        counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), others)
        cluster["workerGroupSpecs"] = [{"groupName": "nodes", **counts, **group}]
    manifest = {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": metadata,
        "spec": {
            "entrypoint": f"python -m galley train {JOB_FOLDER}/{RECIPE_FILE}",
            # Both count from before the pods are scheduled, and the run's own clock from after.
            "preRunningDeadlineSeconds": 60 * site.queue_minutes,
            "activeDeadlineSeconds": 60 * (site.queue_minutes + site.deadline_minutes),
            "backoffLimit": site.backoff_limit,
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "rayClusterSpec": cluster,
            "submitterPodTemplate": submitter_pod(job, site, pod),
        },
    }
    return "---\n".join(dump_yaml(_quoted(document)) for document in (config_map, manifest))


def _declared_devices(job: Bundle, site: Site) -> dict[str, str]:
    resource, devices = site.hardware.ray_resource, job.recipe.cluster.devices_per_node
    if resource == "GPU":
        return {"num-gpus": str(devices)}
    # KubeRay puts this into a shell command as it is.
    return {"resources": json.dumps(json.dumps({resource: devices}))}


def _quoted(value: Any) -> Any:
    """Puts quotes around each text that kubectl would otherwise read as another type."""
    if isinstance(value, dict):
        return {_quoted(key): _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_quoted(item) for item in value]
    if isinstance(value, str) and NOT_TEXT_IN_KUBECTL.fullmatch(value):
        return DoubleQuotedScalarString(value)
    return value

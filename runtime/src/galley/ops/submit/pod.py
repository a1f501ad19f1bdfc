"""Builds the pod templates of a RayJob: one for its nodes, and one for KubeRay's submitter."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from galley.errors import InputError
from galley.ops.submit.bundle import Bundle
from galley.ops.submit.patch import merge, read_patch
from galley.ops.submit.site import Site

SHARED, JOB_FOLDER = Path("/shared"), "/etc/galley"
CPUS_PER_DEVICE, MEMORY_GIB_PER_DEVICE, SHM_GIB_PER_DEVICE = 8, 96, 8
BOOTSTRAP = "ray_bootstrap_config.yaml"
CONTAINER = "ray"
INSTANCE_LABEL = "app.kubernetes.io/instance"
SUBMITTER_INHERITS = ("nodeSelector", "imagePullSecrets", "serviceAccountName", "priorityClassName")
SUBMITTER_RESOURCES = {
    "requests": {"cpu": "500m", "memory": "200Mi"},
    "limits": {"cpu": 1, "memory": "1Gi"},
}

Pod = dict[str, Any]


def node_pod(job: Bundle, site: Site) -> Pod:
    """Returns the template of the head and of the workers, with the user's patch applied."""
    volumes = _volumes(job, site)
    container = _container(job, site)
    container["volumeMounts"] = [{"name": name, **mount} for name, (mount, _) in volumes.items()]
    spec: dict[str, Any] = {
        "containers": [container],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }
    if site.node_selector:
        spec["nodeSelector"] = dict(site.node_selector)
    if site.tolerations:
        spec["tolerations"] = list(site.tolerations)
    if job.recipe.cluster.nodes > 1:  # Ray spreads over pods, and two of them may fit on one host
        required = {"requiredDuringSchedulingIgnoredDuringExecution": [_hosts_of(job)]}
        spec["affinity"] = {"podAntiAffinity": required}
    pod: Pod = {"metadata": {"labels": {INSTANCE_LABEL: job.name}}, "spec": spec}
    for file in site.pod_patches:
        pod = merge(pod, read_patch(file))
    _check_patched(pod, job, site)
    # The requests follow last, so that a patch which lowers a limit leaves no request above it.
    resources = pod["spec"]["containers"][0]["resources"]
    resources["requests"] = merge(
        resources["limits"], resources.get("requests", {}), ("resources", "requests")
    )
    for name, limit in resources["limits"].items():
        if _amount(request := resources["requests"].get(name, limit)) > _amount(limit):
            raise InputError(
                f"--pod-patch requests {request} of {name}, above the limit of {limit}. Set "
                "the limit, which the request then follows."
            )
    return pod


def _amount(quantity: object) -> float:
    """Reads a Kubernetes quantity, such as 8, 500m or 96Gi."""
    number, unit = re.findall(r"(?s)^(.*?)([kKMGTPE]i?|m|)$", str(quantity))[0]
    power = "mkMGTPE".index(unit[0].replace("K", "k")) if unit else 0
    try:
        return float(number) * (1e-3 if unit == "m" else (1024 if "i" in unit else 1e3) ** power)
    except ValueError:
        raise InputError(f"--pod-patch: '{quantity}' is no quantity, as 8 or 96Gi is.") from None


def submitter_pod(job: Bundle, site: Site, node: Pod) -> Pod:
    """Returns the template of the pod that submits the job and follows its log.

    KubeRay's default has no pull secret, and pulls the large image onto any host of any
    architecture. Its SidecarMode would start the job before the workers are ready.
    """
    spec, ray = node["spec"], node["spec"]["containers"][0]
    image = {key: ray[key] for key in ("image", "imagePullPolicy") if key in ray}
    # This is only a preference, or the job would never start on hosts with no CPU to spare.
    preferred = [{"weight": 100, "podAffinityTerm": _hosts_of(job)}]
    affinity = {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    if node_affinity := spec.get("affinity", {}).get("nodeAffinity"):
        affinity["nodeAffinity"] = node_affinity
    # Clusters often grant this toleration only to the pods that ask for a device.
    device_taint = {"key": site.device_resource, "operator": "Exists"}
    return {
        "spec": {
            "restartPolicy": "Never",
            "containers": [{"name": "submitter", **image, "resources": SUBMITTER_RESOURCES}],
            **{key: spec[key] for key in SUBMITTER_INHERITS if key in spec},
            "tolerations": [*spec.get("tolerations", ()), device_taint],
            "affinity": affinity,
        }
    }


def _hosts_of(job: Bundle) -> dict[str, Any]:
    selector = {"matchLabels": {INSTANCE_LABEL: job.name}}
    return {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}


def _container(job: Bundle, site: Site) -> dict[str, Any]:
    devices = job.recipe.cluster.devices_per_node
    limits = {
        site.device_resource: devices,
        **site.rdma_resources,
        "cpu": CPUS_PER_DEVICE * devices,
        "memory": f"{MEMORY_GIB_PER_DEVICE * devices}Gi",
    }
    variables = {
        **job.variables,
        "GALLEY_PLATFORM": site.hardware.platform,
        "HF_HOME": str(SHARED / "huggingface"),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    container: dict[str, Any] = {
        "name": CONTAINER,
        "image": site.image,
        # Kubernetes expands $(NAME) in a value, and reads $$ as $.
        "env": [{"name": n, "value": value.replace("$", "$$")} for n, value in variables.items()],
        "envFrom": [{"secretRef": {"name": site.secret, "optional": True}}],
        "resources": {"limits": limits},
    }
    if site.rdma_resources:  # the network card needs its buffers locked in memory
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    if commands := site.hardware.entrypoint_commands:
        # KubeRay replaces the image's entrypoint by `ARGS && ulimit ...; ray start`. An image that
        # lacks one of the scripts should still get its ulimit.
        container["args"] = ["; ".join((*commands, "true"))]
    return container


def _volumes(job: Bundle, site: Site) -> Mapping[str, tuple[dict[str, Any], dict[str, Any]]]:
    """Returns the mount and the source of each volume. Users' patches rely on the names."""
    devices = job.recipe.cluster.devices_per_node
    paths = [{"key": f"file-{number}", "path": path} for number, path in enumerate(job.files)]
    memory = {"medium": "Memory", "sizeLimit": f"{SHM_GIB_PER_DEVICE * devices}Gi"}
    claim = {"claimName": site.volume_claim}
    return {
        "shared": ({"mountPath": str(SHARED)}, {"persistentVolumeClaim": claim}),
        "shm": ({"mountPath": "/dev/shm"}, {"emptyDir": memory}),
        "recipe": ({"mountPath": JOB_FOLDER}, {"configMap": {"name": job.name, "items": paths}}),
        "ray-bootstrap": (
            {"mountPath": f"/root/{BOOTSTRAP}", "subPath": BOOTSTRAP},
            {"configMap": {"name": job.name}},
        ),
        **{
            f"host-{Path(p).name}": ({"mountPath": p, "readOnly": True}, {"hostPath": {"path": p}})
            for p in site.hardware.host_paths
        },
    }


def _check_patched(pod: Pod, job: Bundle, site: Site) -> None:
    """Refuses what the RayJob's schema lets through, but no pod of the job could run with."""
    spec = pod.get("spec", {})
    containers = spec.get("containers", [])
    if not containers or containers[0]["name"] != CONTAINER:
        raise InputError(f"--pod-patch must keep '{CONTAINER}' as the pod's first container.")
    volumes = [volume["name"] for volume in spec.get("volumes", ())]
    for container in (*containers, *spec.get("initContainers", ())):
        if "image" not in container:
            raise InputError(
                f"--pod-patch leaves the container '{container['name']}' without an image. "
                f"Give it one; or, to change the container that trains, name it '{CONTAINER}'."
            )
        for mount in container.get("volumeMounts", ()):
            if mount.get("name") not in volumes:
                raise InputError(
                    f"--pod-patch: the mount at {mount['mountPath']} names no volume. Add one to "
                    f"spec.volumes, or name one of: {', '.join(volumes)}."
                )
        for variable in container.get("env", ()):
            if not isinstance(variable.get("value", ""), str):
                raise InputError(f"--pod-patch: the value of {variable['name']} needs quotes.")
    metadata = pod.get("metadata", {})
    for owner, field in ((metadata, "labels"), (metadata, "annotations"), (spec, "nodeSelector")):
        for name, value in merge({}, owner.get(field, {}), (field,)).items():
            if not isinstance(value, str):
                raise InputError(f"--pod-patch: the value of {name} in {field} needs quotes.")
    if metadata.get("labels", {}).get(INSTANCE_LABEL) != job.name:
        raise InputError(
            f"--pod-patch must keep the label {INSTANCE_LABEL}, by which the pods are placed."
        )
    devices = containers[0].get("resources", {}).get("limits", {}).get(site.device_resource)
    if str(devices) != str(wanted := job.recipe.cluster.devices_per_node):
        raise InputError(
            f"--pod-patch must keep the limit of {wanted} {site.device_resource}. To change it, "
            "set cluster.devices_per_node or --device-resource."
        )
    # The submitter's template takes parts of these.
    for key, empty in (("affinity", {}), ("tolerations", [])):
        merge(empty, spec.get(key, empty), ("spec", key))

"""Merges a user's patch into a pod template, in the manner of a strategic merge patch."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from galley.errors import InputError
from galley.recipe.files import parse_yaml

SPEC_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "hostAliases": "ip",
}
CONTAINER_MERGE_KEYS = {"env": "name", "volumeMounts": "mountPath"}
# An entry of these lists has one source, so a patch that names another replaces the old one.
SINGLE_SOURCE_LISTS = ("env", "volumes")
# Kubernetes would replace these lists, and so undo --toleration, --secret, --rdma-resource and the
# rule of one pod on each host.
APPENDED_LISTS = ("tolerations", "envFrom", "add", "requiredDuringSchedulingIgnoredDuringExecution")
DIRECTIVE = "$patch"
REPLACE = {DIRECTIVE: "replace"}


def read_patch(file: Path) -> dict[str, Any]:
    origin = f"--pod-patch {file}"
    parse_yaml(file, origin)  # refuses what is unreadable or too large
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)  # as in kubectl, 0644 is octal and `yes` is true
    patch = yaml.load(file)
    if isinstance(patch, dict) and patch.get("kind") == "Pod":
        patch = {key: value for key, value in patch.items() if key not in ("apiVersion", "kind")}
    if not isinstance(patch, dict) or not patch or patch.keys() - {"metadata", "spec"}:
        raise InputError(f"{origin} must hold a pod's 'spec:', its 'metadata:' or both, alone.")
    return patch


def merge(base: Any, patch: Any, path: tuple[str, ...] = ()) -> Any:
    """Returns `base` with `patch` applied, and changes neither."""
    key = _merge_key(path)
    if (key or isinstance(base, list)) and not isinstance(patch, list):
        raise _error(path, "must be a list")
    if isinstance(base, dict) and not isinstance(patch, dict):
        raise _error(path, "must be a mapping")
    if isinstance(patch, dict):
        return _merge_mapping(base if isinstance(base, dict) else {}, patch, path)
    if not isinstance(patch, list):
        return patch
    kept = base if isinstance(base, list) and REPLACE not in patch else []
    entries = [entry for entry in patch if entry != REPLACE]
    if key:
        return _merge_by_key(kept, entries, key, path)
    added = [merge(None, entry, (*path, str(number))) for number, entry in enumerate(entries)]
    return kept + [e for e in added if e not in kept] if path[-1] in APPENDED_LISTS else added


def _merge_key(path: tuple[str, ...]) -> str | None:
    """Returns the field that identifies the entries of the list at `path`, if they have one."""
    match path:
        case ("spec", name):
            return SPEC_MERGE_KEYS.get(name)
        case ("spec", "containers" | "initContainers", _, name):
            return CONTAINER_MERGE_KEYS.get(name)
    return None


def _merge_mapping(
    base: dict[str, Any], patch: dict[str, Any], path: tuple[str, ...]
) -> dict[str, Any]:
    merged = {} if patch.get(DIRECTIVE) == "replace" else dict(base)
    for key, value in patch.items():
        if not isinstance(key, str):
            raise _error(path, f"has the key {key}, which YAML does not read as text. Quote it")
        if (key, value) == (DIRECTIVE, "replace"):
            continue
        if key.startswith("$"):
            raise _error(
                path, f"has '{key}: {value}'. Only '$patch: replace' and '$patch: delete' work"
            )
        if value is None or value == {DIRECTIVE: "delete"}:
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value, (*path, key))
    return merged


def _merge_by_key(base: list[Any], patch: list[Any], key: str, path: tuple[str, ...]) -> list[Any]:
    """Merges entries by `key`. New ones go last, as KubeRay starts Ray in the first container."""
    merged = {entry[key]: entry for entry in base}
    for entry in patch:
        if not isinstance(entry, dict) or not isinstance(name := entry.get(key), str):
            raise _error(path, f"has an entry without a '{key}'")
        if entry.get(DIRECTIVE) == "delete":
            if merged.pop(name, None) is None:
                raise _error(path, f"has no '{name}' to delete. It has: {', '.join(merged)}")
            continue
        old = merged.get(name, {})
        if path[-1] in SINGLE_SOURCE_LISTS and entry.keys() - old.keys():
            old = {}
        merged[name] = _merge_mapping(old, entry, (*path, name))
    return list(merged.values())


def _error(path: tuple[str, ...], problem: str) -> InputError:
    return InputError(f"--pod-patch: {'.'.join(path)} {problem}.")

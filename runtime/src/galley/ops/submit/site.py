"""Parses a Kubernetes cluster's settings from the options of `galley submit`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from galley.errors import InputError, suggest
from galley.hardware import Hardware

# KubeRay accepts any text in these places. A bad name would show only as pods that never appear.
SUBDOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
LABEL = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LABEL_KEY = rf"({SUBDOMAIN}/)?{LABEL}"
RESOURCE = rf"{SUBDOMAIN}/{LABEL}"
TAINT_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")


@dataclass(frozen=True, kw_only=True)
class Site:
    hardware: Hardware
    image: str
    volume_claim: str
    secret: str
    device_resource: str
    rdma_resources: Mapping[str, int]
    node_selector: Mapping[str, str]
    tolerations: Sequence[Mapping[str, str]]
    pod_patches: Sequence[Path]
    deadline_minutes: int
    queue_minutes: int
    backoff_limit: int

    def __post_init__(self) -> None:
        name = "a name of lower-case letters, digits, '-' and '.'"
        _match(r"\S+", self.image, "--image", "a name such as registry.example/galley:v1")
        _match(SUBDOMAIN, self.volume_claim, "--volume-claim", name)
        _match(SUBDOMAIN, self.secret, "--secret", name)
        _match(
            RESOURCE,
            self.device_resource,
            "--device-resource",
            f"DOMAIN/NAME, as in {self.hardware.kubernetes_resource}",
        )
        if self.device_resource in self.rdma_resources:
            raise InputError(
                f"--rdma-resource {self.device_resource} names the accelerators. Give the "
                "network's resource, which 'kubectl describe node' lists under Allocatable."
            )


def parse_rdma_resources(texts: Sequence[str]) -> dict[str, int]:
    option, form = "--rdma-resource", "DOMAIN/NAME[=COUNT] with a count of 1 or more, as in rdma/ib"
    pattern = rf"(?P<key>{RESOURCE})(=(?P<value>[1-9][0-9]{{0,5}}))?"
    return {key: int(count or 1) for key, count in _pairs(pattern, texts, option, form).items()}


def parse_node_selector(texts: Sequence[str]) -> dict[str, str]:
    pattern = rf"(?P<key>{LABEL_KEY})=(?P<value>({LABEL})?)"
    return _pairs(pattern, texts, "--node-selector", "one node label as KEY=VALUE, as in pool=rl")


def parse_toleration(text: str) -> dict[str, str]:
    """Reads a taint as `kubectl taint` writes it. A part that is left out matches anything."""
    pattern = rf"(?P<key>{LABEL_KEY})(=(?P<value>({LABEL})?))?(:(?P<effect>\w+))?"
    form = "one taint as KEY[=VALUE][:EFFECT], as in dedicated=rl:NoSchedule"
    parts = _match(pattern, text, "--toleration", form).groupdict()
    if (effect := parts["effect"]) and effect not in TAINT_EFFECTS:
        raise InputError(
            f"--toleration {text}: there is no effect '{effect}'. {suggest(effect, TAINT_EFFECTS)}"
        )
    given = {name: part for name, part in parts.items() if part is not None}
    return given | {"operator": "Equal" if "value" in given else "Exists"}


def _pairs(pattern: str, texts: Sequence[str], option: str, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        match = _match(pattern, text, option, form)
        if match["key"] in pairs:
            raise InputError(f"{option} names {match['key']} twice. Give it once.")
        pairs[match["key"]] = match["value"] or ""
    return pairs


def _match(pattern: str, text: str, option: str, form: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text)):
        raise InputError(f"{option} {text!r} is not valid. Give {form}.")
    return match

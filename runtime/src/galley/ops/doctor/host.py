"""Reports the devices, and compares installed versions with the platform's stack."""

from collections.abc import Iterator
from importlib import metadata

from galley.family.discovery import installed_families
from galley.ops.doctor.finding import Finding
from galley.platform import Platform


def examine_host(platform: Platform) -> Iterator[Finding]:
    kind = f" ({hardware})" if (hardware := platform.hardware()) else ""
    memory = platform.total_memory_bytes() / 2**30
    devices = f"{platform.device_count()} x {platform.device_name()}{kind}, {memory:.0f} GiB"
    yield Finding("ok", f"platform {platform.name}", devices)
    if families := installed_families():
        yield Finding("ok", "families", ", ".join(families))
    else:
        yield Finding("FAILED", "families", "none. In the checkout: pip install ./models/<family>")
    for name, expected in platform.stack.items():
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield Finding("note", name, f"missing. In the checkout: {platform.install_hint}")
            continue
        if found.partition("+")[0] == expected:
            yield Finding("ok", name, found)
        else:
            yield Finding("note", name, f"{found}, and this platform's set has {expected}")

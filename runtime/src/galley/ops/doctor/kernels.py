"""Checks each of the platform's fused kernels on its device."""

from collections.abc import Iterator, Sequence

from galley.family.discovery import installed_families
from galley.ops.doctor.finding import Finding
from galley.platform import Platform
from galley.platform.kernels.checks import LIMITS, check_kernel
from galley.platform.kernels.table import Missing

# Kernels change their tiling at such lengths, and Ascend's causal mask is 2048 wide.
LENGTHS = (511, 512, 513, 2047, 2048, 2049)


def examine_kernels(platform: Platform, lengths: Sequence[int] = LENGTHS) -> Iterator[Finding]:
    device = platform.claim_device(0, 1)
    ruled_out = {
        operation: f"the quirk {quirk.name} rules it out. {quirk.reason}"
        for family in installed_families().values()
        for quirk in family.quirks
        if quirk.applies(platform.name, platform.hardware())
        for operation in quirk.portable_kernels
    }
    for dtype in LIMITS:
        for operation, kernel in platform.fused_kernels(dtype).items():
            subject = f"{operation}, {str(dtype).removeprefix('torch.')}"
            if operation in ruled_out and not isinstance(kernel, Missing):
                kernel = Missing(ruled_out[operation])
            if isinstance(kernel, Missing):
                yield Finding("note", subject, f"portable and slow: {kernel.reason}")
                continue
            check = check_kernel(operation, kernel, device, dtype, lengths)
            yield Finding("ok" if check.passed else "FAILED", subject, check.details)

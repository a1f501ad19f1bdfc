from itertools import chain

import typer


def doctor() -> None:
    """Check this host: devices, versions, collectives, and every fused kernel."""
    from galley.ops.doctor.host import examine_host
    from galley.ops.doctor.kernels import examine_kernels
    from galley.ops.doctor.links import examine_links
    from galley.platform import detect_platform

    platform, failures = detect_platform(), 0
    for finding in chain(
        examine_host(platform), examine_links(platform), examine_kernels(platform)
    ):
        typer.echo(f"{finding.verdict:8}{finding.subject:30}{finding.details}".rstrip())
        failures += finding.verdict == "FAILED"
    if failures:
        raise typer.Exit(1)

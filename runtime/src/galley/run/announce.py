"""What a run says of itself before its first step."""

import logging

from galley.algorithms.base import Job
from galley.cluster.worker import Worker
from galley.plan.fit import Device, Fit
from galley.plan.layout import describe_layout
from galley.platform.base import Transport
from galley.recipe.algorithms import Ppo
from galley.run.display import Display
from galley.run.folder import RunFolder
from galley.run.survey import describe_fields

logger = logging.getLogger(__name__)


def announce(job: Job, folder: RunFolder, display: Display) -> None:
    recipe, adaptation = job.recipe, job.adaptation
    display.say(
        f"Training {recipe.model.describe()} with {recipe.algorithm.name.upper()} on "
        f"{job.workers.pool.describe()} ({describe_layout(recipe.trainer, job.workers.size)}), "
        f"in {folder.path}"
    )
    for part in job.stream.parts:
        if not part.source.is_task:
            display.say(describe_fields(part))
    if recipe.run.epochs:
        display.say(f"run.epochs={recipe.run.epochs:g} is {recipe.run.steps} steps.")
    device = job.workers.call("asking for the device", Worker.describe_device)[0]
    if not device.is_host:
        display.say(f"Device: {device.name}")
    if recipe.cluster.nodes > 1 and job.workers.distributed:
        _name_the_network(job, display)
    kernels = "; ".join(f"{operation}: {name}" for operation, name in adaptation.kernels.items())
    display.say(f"Kernels: {kernels}")
    for quirk in adaptation.quirks:
        display.say(f"Quirk {quirk.name}: {quirk.reason}")
    for operation, reason in adaptation.slow.items():
        logger.warning("The %s runs on a slow, portable kernel: %s.", operation, reason)
    if (
        isinstance(recipe.algorithm, Ppo)
        and recipe.algorithm.critic_warmup_steps >= recipe.run.steps > 0
    ):
        logger.warning("All of run.steps warm the critic up, so the policy will not change.")
    _warn_of_misfit(job, device)


def _name_the_network(job: Job, display: Display) -> None:
    transports = set(filter(None, job.workers.call("connecting the ranks", _connect)))
    if transports:
        display.say(f"Network: {', '.join(sorted(transport.name for transport in transports))}")
    if any(transport.is_tcp for transport in transports):
        logger.warning(
            "Collectives cross nodes by TCP, which is far slower than RDMA. Each node needs "
            "libibverbs and access to its RDMA devices."
        )


def _connect(worker: Worker) -> Transport | None:
    return worker.platform.connect_ranks(worker.device)


def _warn_of_misfit(job: Job, device: Device) -> None:
    """Only warnings: the memory is an estimate, and the user may know better."""
    platform, claimed = job.workers.platform, job.recipe.cluster.platforms
    if claimed and platform.name not in claimed:
        logger.warning(
            "The recipe is made for %s, and this is %s.", " and ".join(claimed), platform.name
        )
    fit = Fit(job.recipe, job.source.family, job.source.text_config, device.shared_by(job.recipe))
    if fit.problems:
        advice = "".join(f" This would fit: {keys}" for keys in fit.alternatives()[:1])
        logger.warning("Memory may run out: %s.%s", "; ".join(fit.problems), advice)
    for warning in fit.warnings:
        logger.warning("Memory is tight: %s.", warning)

"""Prints what a run is about to do, and where, before its models are loaded."""

import logging

from galley.cluster.group import WorkerGroup
from galley.cluster.worker import Worker
from galley.plan.fit import Fit
from galley.plan.layout import describe_layout
from galley.plan.suggest import suggestions
from galley.plan.summary import describe_adapter, describe_teacher
from galley.platform.base import Platform, Transport
from galley.run.display import Display
from galley.run.folder import RunFolder
from galley.run.inputs import Inputs
from galley.run.loop import BUILT_IN
from galley.run.survey import describe_fields
from galley.trainer.adaptation import Adaptation

logger = logging.getLogger(__name__)


def announce(
    inputs: Inputs,
    workers: WorkerGroup,
    adaptation: Adaptation,
    fit: Fit,
    algorithm: str | None,
    folder: RunFolder,
    display: Display,
) -> None:
    recipe = inputs.recipe
    layout = describe_layout(recipe.trainer, workers.size)
    label = recipe.algorithm.name.upper() if algorithm == BUILT_IN else algorithm
    subject = f"Training {recipe.model.describe()} with {label}" if label else "Starting a session"
    display.say(f"{subject} on {workers.pool.describe()} ({layout}), in {folder.path}")
    for part in inputs.train:
        if not part.source.is_task:
            display.say(describe_fields(part))
    if recipe.run.epochs:
        display.say(f"run.epochs={recipe.run.epochs:g} is {recipe.run.steps} steps.")
    if not fit.device.is_host:
        display.say(f"Device: {fit.device.name}")
    if recipe.cluster.nodes > 1 and workers.distributed:
        _name_the_network(workers, display)
    kernels = "; ".join(f"{operation}: {name}" for operation, name in adaptation.kernels.items())
    display.say(f"Kernels: {kernels}")
    for quirk in adaptation.quirks:
        display.say(f"Quirk {quirk.name}: {quirk.reason}")
    for operation, reason in adaptation.slow.items():
        logger.warning("The %s runs on a slow, portable kernel: %s.", operation, reason)
    for label, text in (("LoRA", describe_adapter(fit)), ("Teacher", describe_teacher(fit))):
        if text:
            display.say(f"{label}: {text}")
    if recipe.algorithm.needs.reward_is_optional and recipe.reward.function:
        display.say(
            f"The reward {recipe.reward.function} is only logged. If it does not suit these rows, "
            "set reward.function=null."
        )
    _warn_of_misfit(fit, workers.platform)


def _name_the_network(workers: WorkerGroup, display: Display) -> None:
    transports = set(filter(None, workers.call("connecting the ranks", _connect)))
    if transports:
        display.say(f"Network: {', '.join(sorted(transport.name for transport in transports))}")
    if any(transport.is_tcp for transport in transports):
        logger.warning(
            "Collectives cross nodes by TCP, which is far slower than RDMA. Each node needs "
            "libibverbs and access to its RDMA devices."
        )


def _connect(worker: Worker) -> Transport | None:
    return worker.platform.connect_ranks(worker.device)


def _warn_of_misfit(fit: Fit, platform: Platform) -> None:
    """Warns of the wrong platform or too little memory. An estimate is no reason to refuse."""
    claimed = fit.recipe.cluster.platforms
    if claimed and platform.name not in claimed:
        logger.warning(
            "The recipe is made for %s, and this is %s.", " and ".join(claimed), platform.name
        )
    if fit.problems:
        advice = "".join(f" This would fit: {best.overrides}" for best in suggestions(fit)[:1])
        logger.warning("Memory may run out: %s.%s", "; ".join(fit.problems), advice)
    for warning in fit.warnings:
        logger.warning("Memory is tight: %s.", warning)

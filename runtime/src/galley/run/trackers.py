"""Copies of the metrics for TensorBoard and Weights & Biases."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from galley.errors import InputError, require_extra
from galley.recipe import Recipe
from galley.run.folder import RunFolder

Tracker = Callable[[int, Mapping[str, float]], None]


def check_trackers(recipe: Recipe) -> None:
    if recipe.logging.tensorboard:
        require_extra("tensorboard", "tensorboard", "logging.tensorboard")
    if recipe.logging.wandb_project:
        require_extra("wandb", "wandb", "logging.wandb_project")


def open_trackers(
    recipe: Recipe, folder: RunFolder, first_step: int, stack: ExitStack
) -> list[Tracker]:
    trackers = []
    if recipe.logging.tensorboard:
        trackers.append(_tensorboard(folder, first_step, stack))
    if recipe.logging.wandb_project:
        trackers.append(_wandb(recipe, folder, stack))
    return trackers


def _tensorboard(folder: RunFolder, first_step: int, stack: ExitStack) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(SummaryWriter(folder.path / "tensorboard", purge_step=first_step))

    def track(step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return track


def _wandb(recipe: Recipe, folder: RunFolder, stack: ExitStack) -> Tracker:
    import wandb

    try:
        run: Any = wandb.init(
            project=recipe.logging.wandb_project,
            name=folder.path.resolve().name,
            id=folder.record.id,
            resume="allow",
            dir=folder.path,
            config=recipe.model_dump(mode="json"),
        )
    except wandb.Error as error:
        raise InputError(f"Weights & Biases did not start: {error}") from None
    stack.enter_context(run)
    return lambda step, metrics: run.log(dict(metrics), step=step)

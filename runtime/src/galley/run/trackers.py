"""Copies the metrics to TensorBoard and Weights & Biases, and some samples to the latter."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from galley.errors import require_extra
from galley.files import write_text
from galley.journal import read_journal
from galley.recipe import Recipe
from galley.run.folder import RunFolder
from galley.run.sample_table import COLUMNS, SampleTable

logger = logging.getLogger(__name__)

WANDB_SECONDS = 60.0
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
    """Starts or resumes the W&B run. Nothing that goes wrong in W&B stops the training."""
    # A step that runs again after a crash is not sent twice. Offline, no server remembers them.
    marker = folder.wandb_step_file
    try:
        run = _start_wandb(recipe, folder)
        stack.push(partial(_finish_wandb, run))
        next_step = (int(marker.read_text()) if marker.exists() else 0) if run.offline else run.step
    except Exception as error:
        logger.warning(
            "Weights & Biases did not start (%s). The run goes on without it, and the next start "
            "sends what it missed.",
            str(error).strip().partition("\n")[0] or type(error).__name__,
        )
        return lambda step, metrics: None

    samples = SampleTable(folder.samples_file)

    def send(step: int, metrics: Mapping[str, float]) -> None:
        if step < next_step:
            return
        if step % recipe.validation.every == 0 or step == recipe.run.steps:
            _quietly(lambda: _log_table(run, samples.rows_of(step), step))
        _quietly(lambda: run.log(dict(metrics), step=step, commit=True))
        _quietly(lambda: write_text(marker, str(step + 1)))

    def track(step: int, metrics: Mapping[str, float]) -> None:
        send(step, metrics)
        samples.skip_to_end()

    for line in read_journal(folder.metrics_file):
        send(line.pop("step"), line)
    samples.skip_to_end()
    return track


def _log_table(run: Any, rows: list[list[Any]], step: int) -> None:
    """Logs one step's samples. A table of all the steps would be uploaded whole each time."""
    import wandb

    if rows:
        run.log({"samples": wandb.Table(list(COLUMNS), rows)}, step=step, commit=False)


def _start_wandb(recipe: Recipe, folder: RunFolder) -> Any:
    import wandb

    timeouts = dict.fromkeys(("init_timeout", "login_timeout", "finish_timeout"), WANDB_SECONDS)
    known = {
        name: seconds for name, seconds in timeouts.items() if name in wandb.Settings.model_fields
    }
    return wandb.init(
        project=recipe.logging.wandb_project,
        name=recipe.logging.wandb_name or folder.path.resolve().name,
        group=recipe.logging.wandb_group,
        tags=recipe.logging.wandb_tags or None,
        id=folder.record.id,
        resume="allow",
        dir=folder.path,
        config=recipe.model_dump(mode="json"),
        settings=wandb.Settings.model_validate(known),
    )


def _finish_wandb(run: Any, error_type: type[BaseException] | None, *_: object) -> None:
    """Ends the W&B run, as Failed if an exception is unwinding the training."""
    _quietly(lambda: run.finish(exit_code=1 if error_type else 0))


def _quietly(call: Callable[[], object]) -> None:
    try:
        call()
    except Exception as error:
        logger.warning("Weights & Biases failed, and metrics.jsonl still has every step: %s", error)

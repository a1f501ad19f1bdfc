"""Training as a function."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from galley.processes import refuse_in_reward_worker
from galley.recipe import Recipe

if TYPE_CHECKING:
    from galley.run.folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    model_dir: Path
    """The trained model, in Hugging Face format."""
    metrics: list[dict[str, float]]
    """The lines of metrics.jsonl."""


def train(recipe: Recipe, *, fresh: bool = False) -> TrainResult:
    """Runs or resumes a recipe. `fresh` first renames an existing run folder."""
    refuse_in_reward_worker()
    if not isinstance(recipe, Recipe):
        raise TypeError(f"train takes a Recipe: write train(load_recipe({recipe!r}))")
    from galley.journal import read_journal
    from galley.run.display import Display
    from galley.run.folder import RunFolder
    from galley.run.stopping import Stopping
    from galley.run.trackers import check_trackers

    stopping = Stopping(recipe.run.max_minutes)
    check_trackers(recipe)
    with Display() as display, RunFolder.claim(recipe, fresh=fresh) as folder:
        if folder.has_finished(recipe) and _has_whole_model(folder):
            done, key = folder.record.exported_step, "epochs" if recipe.run.epochs else "steps"
            display.say(f"{folder.path} finished at step {done}. A larger run.{key} continues it.")
        else:
            from galley.run.loop import run_training

            run_training(recipe, folder, display, stopping)
        display.show_summary(folder)
    return TrainResult(folder.path, folder.model, read_journal(folder.metrics_file))


def _has_whole_model(folder: "RunFolder") -> bool:
    from galley.run.trained import model_damage

    if not folder.model.is_dir():
        return False
    if damage := model_damage(folder):
        logger.warning("The model has to be exported again: %s.", damage)
    return damage is None

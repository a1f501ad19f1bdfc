"""Training as a function."""

from dataclasses import dataclass
from pathlib import Path

from galley.recipe import Recipe


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    model_dir: Path
    """The trained model, in Hugging Face format."""
    metrics: list[dict[str, float]]
    """The lines of metrics.jsonl."""


def train(recipe: Recipe, *, fresh: bool = False) -> TrainResult:
    """Runs or resumes a recipe. `fresh` first renames an existing run folder."""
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
        done = folder.record.exported_step
        if done is not None and done >= recipe.run.steps and folder.model.is_dir():
            display.say(f"{folder.path} finished at step {done}. A larger run.steps continues it.")
        else:
            from galley.run.loop import run_training

            run_training(recipe, folder, display, stopping)
        display.show_summary(folder)
    return TrainResult(folder.path, folder.model, read_journal(folder.metrics_file))

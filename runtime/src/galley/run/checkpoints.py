"""Saving and restoring all that a run needs to go on."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError

from galley.errors import InputError, RunError
from galley.files import building, read_json, write_json
from galley.trainer.driver import Trainer

STATE_FILE = "state.json"


@dataclass(frozen=True)
class Progress:
    step: int = 0
    data_position: int = 0
    dropped_rows: int = 0


def saved_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    numbered = (path for path in folder.glob("step-*") if path.name[5:].isdigit())
    return dict(sorted((int(path.name[5:]), path) for path in numbered))


def save_checkpoint(
    folder: Path, progress: Progress, trainers: Mapping[str, Trainer], keep: int
) -> None:
    with building(folder / f"step-{progress.step:06d}") as partial:
        for role, trainer in trainers.items():
            trainer.save(partial / role)
        write_json(partial / STATE_FILE, asdict(progress))
    for old in list(saved_checkpoints(folder).values())[:-keep]:
        shutil.rmtree(old)


def load_checkpoint(checkpoint: Path, trainers: Mapping[str, Trainer]) -> Progress:
    try:
        for role, trainer in trainers.items():
            trainer.load(checkpoint / role)
        return Progress(**read_json(checkpoint / STATE_FILE))
    except (OSError, SafetensorError, RunError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise InputError(
            f"The checkpoint {checkpoint} does not load: {reason}\n"
            "Move it away to go on from the one before it."
        ) from error

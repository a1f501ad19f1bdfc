"""Deletes old and unfinished checkpoints, but none that holds something of the user's."""

import logging
import os
import re
import shutil
from pathlib import Path

from galley.files import SCRATCH_SUFFIX, file_digests, scratch_name
from galley.recipe import schema
from galley.run.checkpoints import (
    STATE_FILE,
    Damaged,
    best_checkpoint,
    recorded_digests,
    saved_checkpoints,
)

logger = logging.getLogger(__name__)


class Pruner:
    def __init__(self, folder: Path, settings: schema.Checkpoint) -> None:
        self._folder, self._settings = folder, settings
        self._spared: set[int] = set()

    def remove_old(self) -> None:
        best = best_checkpoint(self._folder) if self._settings.keep_best else None
        for step, old in list(saved_checkpoints(self._folder).items())[: -self._settings.keep]:
            if step in self._spared or (best and step == best.step):
                continue
            if foreign := _foreign_entry(old):
                self._spared.add(step)
                logger.warning(
                    "%s is not deleted, since %s is not as Galley left it.", old, foreign
                )
            else:  # it is hidden first, so that a crash leaves no partial checkpoint in sight
                shutil.rmtree(old.rename(scratch_name(old)))


def remove_unfinished(folder: Path) -> None:
    """Deletes what a killed process left of a save. Earlier releases used the shorter names."""
    for path in folder.glob(".step-*"):
        if re.fullmatch(rf"\.step-\d{{6,}}({SCRATCH_SUFFIX}|\.partial|\.old)", path.name):
            shutil.rmtree(path, ignore_errors=True)


def _foreign_entry(checkpoint: Path) -> Path | None:
    """Returns something in the checkpoint that was added, changed or made read-only."""
    state = checkpoint / STATE_FILE
    try:
        digests = {checkpoint / name: d for name, d in recorded_digests(checkpoint).items()}
    except Damaged:
        return state
    own = {checkpoint, state, *digests, *(file.parent for file in digests)}
    entries = [checkpoint, *sorted(checkpoint.rglob("*"))]
    if added := [path for path in entries if path not in own or path.is_symlink()]:
        return added[0]
    if protected := [
        p for p in entries if not (p.stat().st_mode & 0o222 and os.access(p, os.W_OK))
    ]:
        return protected[0]
    # A checkpoint is too large to read again on every save. Its state is the last file written.
    saved_at = state.stat().st_mtime_ns
    touched = [path for path in entries if path in digests and path.stat().st_ctime_ns > saved_at]
    found = zip(touched, file_digests(touched), strict=True)
    return next((path for path, digest in found if digest != digests[path]), None)

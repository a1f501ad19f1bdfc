"""Saves checkpoints, in the background if asked, and puts each in place once it is whole."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Self

from galley.files import building, follow_umask
from galley.recipe import schema
from galley.run.checkpoints import Progress, best_checkpoint, write_state
from galley.run.pruning import Pruner
from galley.trainer.trainer import Trainer
from galley.weights.state_files import file_of, take_receipt

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pending:
    progress: Progress
    scratch: Path
    placing: ExitStack
    """Closing it puts the scratch folder in place, or after an error removes it."""
    blocked_seconds: float


class Saver:
    """Writes a run's checkpoints. At most one is under way at a time."""

    def __init__(
        self,
        folder: Path,
        trainers: Mapping[str, Trainer],
        ranks: int,
        settings: schema.Checkpoint,
        note_seconds: Callable[[float], None],
    ) -> None:
        """After each save, `note_seconds` is told how long one could keep the run from ending."""
        self._folder, self._trainers, self._settings = folder, trainers, settings
        self._ranks, self._note_seconds = ranks, note_seconds
        self._pruner = Pruner(folder, settings)
        self._pending: _Pending | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        at: TracebackType | None,
    ) -> None:
        if error is None:
            self.finish()
        elif self._pending:
            if isinstance(error, Exception):  # else the user wants to stop at once
                with suppress(Exception):
                    self._wait()
            self._salvage(self._pending, error)

    def save(self, progress: Progress) -> None:
        self.finish()
        started, background = time.monotonic(), self._settings.background
        with ExitStack() as stack:
            scratch = stack.enter_context(building(self._folder / f"step-{progress.step:06d}"))
            for role, trainer in self._trainers.items():
                trainer.save(scratch / role, background=background)
            self._pending = _Pending(progress, scratch, stack.pop_all(), time.monotonic() - started)
        if not background:
            self.finish()

    def would_be_best(self, score: float | None) -> bool:
        if score is None or not self._settings.keep_best:
            return False
        self.finish()
        best = best_checkpoint(self._folder)
        return best is None or best.score is None or score > best.score

    def finish_if_written(self) -> None:
        if self._pending and not any(trainer.is_writing for trainer in self._trainers.values()):
            self.finish()

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if not pending:
            return
        try:
            self._wait()
        except BaseException as error:
            self._salvage(pending, error)
            raise
        self._place(pending)

    def _wait(self) -> None:
        for trainer in self._trainers.values():
            trainer.finish_writing()

    def _salvage(self, pending: _Pending, error: BaseException) -> None:
        """Puts a checkpoint in place after a failure, if the ranks had finished writing it."""
        if not isinstance(error, Exception):
            pending.placing.__exit__(type(error), error, None)
            return
        try:
            self._place(pending)
        except OSError:
            step = pending.progress.step
            logger.warning("The checkpoint of step %d was not yet written, and is lost.", step)

    def _place(self, pending: _Pending) -> None:
        names = [f"{role}/{file_of(n)}" for role in self._trainers for n in range(self._ranks)]
        with pending.placing:
            started = time.monotonic()
            files = {name: take_receipt(pending.scratch / name) for name in names}
            follow_umask(pending.scratch)  # first, or pruning would take it for a later change
            write_state(pending.scratch, pending.progress, {n: f.digest for n, f in files.items()})
        self._pruner.remove_old()
        # A stop may have to wait for one background write, and then for its own.
        writing = 2 * max(file.seconds for file in files.values()) * self._settings.background
        self._note_seconds(pending.blocked_seconds + writing + time.monotonic() - started)

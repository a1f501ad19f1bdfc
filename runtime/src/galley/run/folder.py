"""Knows the files of a run folder, and decides whether a recipe may continue the run there."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from galley.errors import InputError, explaining_os_errors
from galley.files import SCRATCH_SUFFIX, read_json, set_aside, write_json, write_text
from galley.recipe import Recipe, load_recipe
from galley.recipe.files import dump_yaml, parse_yaml
from galley.recipe.identity import differences, without_ignored_columns
from galley.recipe.loading import validate
from galley.recipe.overlays import file_overlay
from galley.recipe.paths import absolute_paths, exists, map_paths
from galley.recipe.stored import RECIPE_FILE, RECORD_FILE, StoredRecipe, record_location, run_id
from galley.run.revisions import Pins
from galley.run.written import WrittenFolder

logger = logging.getLogger(__name__)

FORMAT = 1
TEACHER_FOLDER = "teacher"
LATER_SECTIONS = {"agent", "lora"}  # a recipe that an earlier release stored may lack these
UNFINISHED_RECORD = re.compile(rf"\.run\.json({SCRATCH_SUFFIX}|\.partial)")
LEFTOVER_FOLDER = re.compile(rf"\.(model|base|teacher|adapter|starting_adapter){SCRATCH_SUFFIX}")


def refuse_newer(found: int, newest: int, path: Path) -> None:
    if found > newest:
        raise InputError(
            f"{path} has format {found}, and this Galley reads up to {newest}. Upgrade Galley."
        )


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json."""

    format: int
    id: str
    exported_step: int | None = None
    exported_epochs: float | None = None
    """The `run.epochs` that the exported step completed, if the run was given one."""
    algorithm: str | None = None
    """The name of the user's own algorithm, or None if the run has the recipe's built-in one."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_file = path / RECIPE_FILE
        self.metrics_file = path / "metrics.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.timeline_file = path / "timeline.jsonl"
        self.bad_rows_file = path / "bad_rows.jsonl"
        self.inputs_file = path / "inputs.json"
        self.report_file = path / "report.html"
        self.reference_file = path / "reference_log_probs.json"
        self.checkpoints = path / "checkpoints"
        self.profiles = path / "profiles"
        self.wandb_step_file = path / "wandb" / "next-step"
        self.base_model = path / "base"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.starting_adapter = path / "starting_adapter"
        self._record_file = path / RECORD_FILE
        self._lock_file = path / ".lock"

    @classmethod
    @contextmanager
    def claim(cls, recipe: Recipe, *, fresh: bool) -> Iterator[Self]:
        """Locks and yields this recipe's run folder. It refuses one that holds anything else."""
        if recipe.run.dir is None:
            raise InputError("The recipe has no run.dir.")
        folder = cls(Path(recipe.run.dir).expanduser())
        with explaining_os_errors(f"run.dir {folder.path} cannot be written"):
            folder._refuse_unusable()
            if recipe.lora.is_set:
                folder._refuse_inputs_in(folder.adapter, recipe, "the run writes its adapter there")
            if fresh and folder.exists:
                folder._set_aside_whole(recipe)
            if not folder.exists:
                folder.path.resolve().mkdir(parents=True, exist_ok=True)
                folder._write_record(RunRecord(FORMAT, uuid4().hex))
        with folder._locked():
            trimmed = []
            if folder.has_begun:
                folder._refuse_other_recipe(recipe)
            else:
                trimmed = folder._clear_for_trimming(recipe)
            for path in folder.path.iterdir():
                if LEFTOVER_FOLDER.fullmatch(path.name):
                    shutil.rmtree(path, ignore_errors=True)
            try:
                yield folder
            finally:
                for written in trimmed:
                    if not folder.has_begun and written.path.is_dir():
                        written.record()

    def _clear_for_trimming(self, recipe: Recipe) -> list[WrittenFolder]:
        """Empties the folders of trimmed models, where a start that failed may have left others."""
        uses = [
            ("model.trim", recipe, self.base_model),
            ("algorithm.teacher_trim", recipe.for_teacher, self.path / TEACHER_FOLDER),
        ]
        cleared = []
        for key, owner, path in uses:
            if owner and owner.model.trim:
                self._refuse_inputs_in(path, recipe, f"{key} writes there")
                cleared.append(WrittenFolder(path))
                cleared[-1].remove()
        return cleared

    def _refuse_unusable(self) -> None:
        if self.exists:
            self.record  # noqa: B018 - it refuses a run.json that is not Galley's
        elif self.path.is_file() or not all(
            UNFINISHED_RECORD.fullmatch(path.name) for path in self.path.glob("*")
        ):
            raise InputError(f"{self.path} exists and is not a Galley run. Choose another run.dir.")

    def _set_aside_whole(self, recipe: Recipe) -> None:
        self._refuse_inputs_in(self.path, recipe, "--fresh would rename that folder")
        aside = Path(f"{self.path.resolve()}.{datetime.now():%Y%m%d-%H%M%S-%f}")
        with self._locked():
            self.path.resolve().rename(aside)
        logger.warning("The earlier run is now in %s.", aside)

    @staticmethod
    def _refuse_inputs_in(folder: Path, recipe: Recipe, because: str) -> None:
        for path in absolute_paths(recipe.model_dump(mode="json")):
            if Path(path).is_relative_to(folder.resolve()):
                raise InputError(
                    f"The recipe reads {path}, which is in {folder}, and {because}. Choose another "
                    "run.dir."
                )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        for path in (self.path, self._lock_file, self.checkpoints, self.model):
            if path.exists() and not os.access(path, os.W_OK):
                raise InputError(
                    f"{path} is read-only. To train on, make it writable, or copy the run and name "
                    "the copy as run.dir. 'galley eval' and 'galley export' read it as it is."
                )
        with self._lock_file.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another process is running in {self.path}, or a Session there is still open."
                ) from None
            except OSError as error:  # as on Lustre without its flock option
                logger.warning("%s cannot be locked against other runs: %s.", self.path, error)
            yield

    @property
    def exists(self) -> bool:
        return self._record_file.is_file()

    @property
    def has_begun(self) -> bool:
        logged = self.metrics_file.is_file() and self.metrics_file.stat().st_size > 0
        return self.exists and (logged or self.checkpoints.exists() or self.model.exists())

    @property
    def record(self) -> RunRecord:
        try:
            content = read_json(self._record_file)
            refuse_newer(content["format"], FORMAT, self.path)
            record = RunRecord(**content)
        except OSError as error:
            raise InputError(f"{self._record_file} cannot be read: {error.strerror}.") from None
        except (KeyError, TypeError):
            record = None
        if record is None or run_id(self.path) is None:
            raise InputError(
                f"{self.path} is not a Galley run: its run.json is another program's, or damaged. "
                "Choose another folder."
            )
        return record

    def has_finished(self, recipe: Recipe) -> bool:
        """Returns True if the run was exported after training as long as the recipe asks."""
        record = self.record
        if recipe.run.epochs is not None:
            return (record.exported_epochs or 0) >= recipe.run.epochs
        return record.exported_step is not None and record.exported_step >= recipe.run.steps

    @property
    def chat_template(self) -> str | None:
        """The text of the `data.chat_template` that the run trained with."""
        inputs = read_json(self.inputs_file) if self.inputs_file.exists() else {}
        text: str | None = inputs.get("chat_template")
        return text

    @property
    def pins(self) -> Pins:
        """The Hub commits that the run started from. A start that failed binds it to none."""
        is_recorded = self.has_begun and self.inputs_file.exists()
        return Pins.read(self.inputs_file) if is_recorded else Pins()

    def as_started(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with the run's Hub commits, and its copy of the starting adapter."""
        if recipe.lora.path and self.has_begun and self.starting_adapter.is_dir():
            recipe = recipe.with_keys("lora", path=str(self.starting_adapter))
        return self.pins.apply(recipe)

    def read_recipe(self) -> Recipe:
        self.record  # noqa: B018 - a newer format is refused before its recipe confuses us
        return load_recipe(self.recipe_file)

    def write_recipe(self, recipe: Recipe) -> None:
        """Stores the recipe, and with it makes a copied or moved folder the run's home."""
        text = dump_yaml(recipe.model_dump(mode="json"))
        if self.has_begun and StoredRecipe.read(self.path).is_copy:
            # Under the original's id, both would log to one Weights & Biases run.
            self.wandb_step_file.unlink(missing_ok=True)
            self._write_record(replace(self.record, id=uuid4().hex))
        if self.recipe_file.is_symlink() or (self.recipe_file.exists() and not self._is_dumped()):
            set_aside(self.recipe_file)
        write_text(self.recipe_file, text)
        record_location(self.path, recipe.run.dir)

    def _is_dumped(self) -> bool:
        """Returns True if recipe.yaml is a whole recipe, laid out as Galley writes one."""
        try:
            tree = parse_yaml(self.recipe_file, str(self.recipe_file))
        except InputError:
            return False
        is_whole = isinstance(tree, dict) and {*tree, *LATER_SECTIONS} == {*Recipe.model_fields}
        return is_whole and dump_yaml(tree).encode() == self.recipe_file.read_bytes()

    def claim_for(self, algorithm: str | None) -> None:
        """Records the run's algorithm, or refuses it if the run has begun with another."""
        if (recorded := self.record.algorithm) == algorithm:
            return
        if self.has_begun:
            old, new = (
                f"the algorithm '{name}' of a Python program" if name else "the recipe's algorithm"
                for name in (recorded, algorithm)
            )
            raise InputError(
                f"{self.path} holds a run of {old}, and this is {new}. Choose another run.dir, or "
                "pass --fresh (in Python, fresh=True) to set that run aside."
            )
        self._write_record(replace(self.record, algorithm=algorithm))

    def mark_exported(self, step: int | None, epochs: float | None = None) -> None:
        self._write_record(replace(self.record, exported_step=step, exported_epochs=epochs))

    def _write_record(self, record: RunRecord) -> None:
        content = asdict(record)
        for optional in ("exported_epochs", "algorithm"):
            if content[optional] is None:
                del content[optional]
        write_json(self._record_file, content)

    def _recipe_with_paths_of(self, recipe: Recipe, stored: StoredRecipe) -> Recipe:
        """Returns the run's own recipe, with `recipe`'s paths where they name the same inputs."""
        given = absolute_paths(recipe.model_dump(mode="json"))
        # A resume compares the content of its inputs, so then their names are evidence enough.
        resumes = any(self.checkpoints.glob("step-*")) and not self.has_finished(recipe)

        def same_input(key: str, old: str) -> str:
            if key == "data.chat_template" and (file := recipe.data.chat_template):
                return file if exists(file) and read_template(file) == self.chat_template else old
            if old in given or not old.startswith("/"):
                return old
            moved = stored.locate(old)
            if resumes and not exists(moved):
                alike = [path for path in given if Path(path).name == Path(old).name]
                return max(alike, key=lambda path: _common_ending(path, old), default=old)
            return moved

        tree: dict[str, Any] = map_paths(stored.tree, same_input)
        return validate([file_overlay(tree, self.recipe_file)], str(self.recipe_file))

    def _refuse_other_recipe(self, recipe: Recipe) -> None:
        stored = StoredRecipe.read(self.path)
        original = RunFolder(stored.origin).checkpoints
        if stored.is_copy and original.resolve() == self.checkpoints.resolve():
            raise InputError(
                f"{self.checkpoints} is a link to the checkpoints of {stored.origin}, which "
                "training here would delete. Copy the run with 'cp -rL'."
            )
        own = self._recipe_with_paths_of(recipe, stored)
        # A run from before that key left out such fields unasked, and needs it to go on as it did.
        predates_ignore = "ignore" not in stored.tree["data"].get("columns", {})
        changed = differences(own, without_ignored_columns(recipe) if predates_ignore else recipe)
        # A revision may be spelt anew while it names the same files. A trimmed model is never read
        # again, and a finished run reads nothing, so there only a recorded commit could tell.
        keys = ("data.revision",) if recipe.model.trim else ("data.revision", "model.revision")
        if changed and all(key.startswith(keys) for key in changed):
            recorded = self.pins
            if recorded.pins or not self.has_finished(recipe):
                asked = recorded.resolve(recipe, has_trimmed_model=self.base_model.exists())
                recorded.refuse_other_commits(asked, self.path)
                return
        if changed:
            lines = "".join(f"\n  {key}: {old!r} -> {new!r}" for key, (old, new) in changed.items())
            raise InputError(
                f"{self.path} holds a run of a different recipe:{lines}\n"
                "Choose another run.dir, or pass --fresh to set that run aside."
            )


def read_template(file: str) -> str:
    """Returns a template's text with one last line end, since Jinja ignores whether it has one."""
    return Path(file).read_text(encoding="utf-8-sig", errors="replace").removesuffix("\n") + "\n"


def _common_ending(one: str, other: str) -> int:
    """Counts the last parts that two paths share."""
    pairs = zip(Path(one).parts[::-1], Path(other).parts[::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def with_recorded_commits(recipe: Recipe) -> Recipe:
    """Returns the recipe as the run in its `run.dir` started, if there is such a run."""
    if recipe.run.dir is None:
        return recipe
    return RunFolder(Path(recipe.run.dir).expanduser()).as_started(recipe)

"""The run folder: what lies where, and whether a recipe may continue what is there."""

import fcntl
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Self
from uuid import uuid4

from galley.errors import InputError
from galley.files import read_json, write_json, write_text
from galley.recipe import Recipe, load_recipe
from galley.recipe.files import dump_yaml
from galley.recipe.identity import differences
from galley.run.revisions import Pins

logger = logging.getLogger(__name__)

FORMAT = 1


def refuse_newer(found: int, path: Path) -> None:
    if found > FORMAT:
        raise InputError(
            f"{path} has format {found}, and this Galley reads up to {FORMAT}. Upgrade Galley."
        )


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json."""

    format: int
    id: str
    exported_step: int | None = None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_file = path / "recipe.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.inputs_file = path / "inputs.json"
        self.report_file = path / "report.html"
        self.reference_file = path / "reference_log_probs.json"
        self.checkpoints = path / "checkpoints"
        self.profiles = path / "profiles"
        self.base_model = path / "base"
        self.model = path / "model"
        self._record_file = path / "run.json"

    @classmethod
    @contextmanager
    def claim(cls, recipe: Recipe, *, fresh: bool) -> Iterator[Self]:
        """The folder of this recipe's run, for one process at a time. Refuses any other folder."""
        if recipe.run.dir is None:
            raise InputError("The recipe has no run.dir.")
        folder = cls(Path(recipe.run.dir).expanduser())
        path = folder.path
        is_foreign = path.is_file() or any(p.name != ".run.json.partial" for p in path.glob("*"))
        if is_foreign and not folder.exists:
            raise InputError(f"{path} exists and is not a Galley run. Choose another run.dir.")
        if fresh and folder.exists:
            aside = Path(f"{path.resolve()}.{datetime.now():%Y%m%d-%H%M%S-%f}")
            with folder._locked():
                path.resolve().rename(aside)
            logger.warning("The earlier run is now in %s.", aside)
        if not folder.exists:
            try:
                path.mkdir(parents=True, exist_ok=True)
                write_json(folder._record_file, asdict(RunRecord(FORMAT, uuid4().hex)))
            except OSError as error:
                raise InputError(f"run.dir {path} cannot be written: {error.strerror}.") from None
        with folder._locked():
            if folder.has_begun:
                folder._refuse_other_recipe(recipe)
            else:  # a start that failed may have prepared another model
                shutil.rmtree(folder.base_model, ignore_errors=True)
            yield folder

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.path / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another process is running in {self.path}.") from None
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
            refuse_newer(content["format"], self.path)
            return RunRecord(**content)
        except (KeyError, TypeError) as error:
            raise InputError(f"{self._record_file} is damaged: {error!r}") from None

    @property
    def pins(self) -> Pins:
        """The Hub commits that the run started from. A start that failed binds it to none."""
        is_recorded = self.has_begun and self.inputs_file.exists()
        return Pins.read(self.inputs_file) if is_recorded else Pins()

    def read_recipe(self) -> Recipe:
        self.record  # noqa: B018 - a newer format is refused before its recipe confuses us
        return load_recipe(self.recipe_file)

    def write_recipe(self, recipe: Recipe) -> None:
        write_text(self.recipe_file, dump_yaml(recipe.model_dump(mode="json")))

    def mark_exported(self, step: int | None) -> None:
        write_json(self._record_file, asdict(replace(self.record, exported_step=step)))

    def _refuse_other_recipe(self, recipe: Recipe) -> None:
        changed = differences(self.read_recipe(), recipe)
        # A revision may be spelt anew while it names the same files. A trimmed model is never read
        # again, and a finished run reads nothing, so there only a recorded commit could tell.
        keys = ("data.revision",) if recipe.model.trim else ("data.revision", "model.revision")
        if changed and all(key.startswith(keys) for key in changed):
            recorded = self.pins
            if recorded.pins or (self.record.exported_step or 0) < recipe.run.steps:
                asked = recorded.resolve(recipe, has_trimmed_model=self.base_model.exists())
                recorded.refuse_other_commits(asked, self.path)
                return
        if changed:
            lines = "".join(f"\n  {key}: {old!r} -> {new!r}" for key, (old, new) in changed.items())
            raise InputError(
                f"{self.path} holds a run of a different recipe:{lines}\n"
                "Choose another run.dir, or pass --fresh to set that run aside."
            )


def with_recorded_commits(recipe: Recipe) -> Recipe:
    """Returns the recipe at the Hub commits of the run in its `run.dir`, if there is such a run."""
    if recipe.run.dir is None:
        return recipe
    return RunFolder(Path(recipe.run.dir).expanduser()).pins.apply(recipe)

"""The Hub commits that a run started from, and to which it keeps when their branches move on."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from galley.errors import InputError
from galley.family.discovery import published_config
from galley.files import read_json
from galley.hub import RepoType, resolve_commit
from galley.recipe import Recipe
from galley.recipe.hub_names import is_hub_model
from galley.recipe.model import Model

REVISION_KEYS: dict[RepoType, str] = {"model": "model.revision", "dataset": "data.revision"}


@dataclass(frozen=True)
class Pin:
    """A Hub repository, the revision that the recipe asked for, and the commit that this was."""

    repo_type: RepoType
    name: str
    revision: str | None
    commit: str


@dataclass(frozen=True)
class Pins:
    """The commits of a recipe's Hub model and datasets."""

    pins: tuple[Pin, ...] = ()

    @classmethod
    def read(cls, inputs_file: Path) -> Self:
        """Reads a run's commits. A run that an earlier release started has none."""
        try:
            return cls(tuple(Pin(**pin) for pin in read_json(inputs_file).get("hub", [])))
        except (AttributeError, TypeError) as error:
            raise InputError(f"{inputs_file} is damaged: {error!r}") from None

    def as_json(self) -> list[dict[str, Any]]:
        return [asdict(pin) for pin in self.pins]

    def resolve(self, recipe: Recipe, *, has_trimmed_model: bool) -> Self:
        """Returns the recipe's commits, and asks the Hub only for those not among these."""
        pins = []
        for model in (each.model for each in (recipe, recipe.for_teacher) if each):
            commit = self._commit("model", model.path, model.revision)
            is_trimmed = has_trimmed_model and model is recipe.model
            if not commit and _reads_model_from_hub(model, is_trimmed):
                commit = resolve_commit(model.path, "model", model.revision)
            if commit:
                pins.append(Pin("model", model.path, model.revision, commit))
        for name, revision in recipe.data.revisions.items():
            known = self._commit("dataset", name, revision)
            commit = known or resolve_commit(name, "dataset", revision)
            pins.append(Pin("dataset", name, revision, commit))
        return type(self)(tuple(pins))

    def apply(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with these commits in place of the revisions that they stand for."""
        model, data = recipe.model, recipe.data
        of_model = self._commit("model", model.path, model.revision) or model.revision
        of_data = {
            name: pinned
            for name, revision in data.revisions.items()
            if (pinned := self._commit("dataset", name, revision) or revision)
        }
        if of_teacher := recipe.for_teacher:
            teacher = of_teacher.model
            commit = self._commit("model", teacher.path, teacher.revision) or teacher.revision
            recipe = recipe.with_keys("algorithm", teacher_revision=commit)
        recipe = recipe.with_keys("model", revision=of_model)
        return recipe.with_keys("data", revision=of_data or None)

    def refuse_other_commits(self, new: Self, run: Path) -> None:
        """Lets a run's revision be spelt anew, as long as it still names the run's commit."""
        commits = {(pin.repo_type, pin.name): pin.commit for pin in self.pins}
        for pin in new.pins:
            if (commit := commits.get((pin.repo_type, pin.name), pin.commit)) != pin.commit:
                raise InputError(
                    f"The run in {run} started from the commit {commit} of {pin.name}, and "
                    f"'{pin.revision or 'main'}' is {pin.commit}. Set "
                    f"{REVISION_KEYS[pin.repo_type]} to the run's commit, choose another run.dir, "
                    "or pass --fresh to set that run aside."
                )

    def _commit(self, repo_type: RepoType, name: str, revision: str | None) -> str | None:
        commits = {(pin.repo_type, pin.name, pin.revision): pin.commit for pin in self.pins}
        return commits.get((repo_type, name, revision))


def _reads_model_from_hub(model: Model, has_trimmed_model: bool) -> bool:
    if not is_hub_model(model.path) or (model.trim and has_trimmed_model):
        return False
    # Random weights need only a config, and a family holds those of its published models.
    is_random = model.trim and model.trim.weights == "random"
    return not (is_random and not model.revision and published_config(model.path))

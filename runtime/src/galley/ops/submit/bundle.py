"""Bundles a job's files: the resolved recipe, its reward code and its chat template."""

import ast
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from galley.errors import InputError
from galley.family.discovery import published_config
from galley.hardware import Hardware
from galley.plan.checks import check_recipe
from galley.recipe import Recipe
from galley.recipe.files import dump_yaml

RECIPE_FILE = "recipe.yaml"
TEMPLATE_FILE = "chat_template.jinja"
START_MINUTES = 20.0
MAX_NAME_LENGTH = 47  # KubeRay's limit for a RayJob


@dataclass(frozen=True)
class Bundle:
    recipe: Recipe
    run_dir: Path
    files: dict[str, str]
    """Maps each relative path to the file's text."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """These environment variables go to the job's processes. They hold no secrets."""

    @property
    def name(self) -> str:
        """Returns a job name made from the recipe's content and the run folder."""
        recipe = self.recipe
        folder = hashlib.sha256(bytes(self.run_dir)).hexdigest()[:6]
        ending = f"-{recipe.cluster.shape}-{recipe.trainer.backend}-{folder}"
        model = re.sub("[^a-z0-9]+", "-", Path(recipe.model.path).name.lower())
        beginning = f"{recipe.algorithm.name}-{model}"[: MAX_NAME_LENGTH - len(ending)]
        return beginning.rstrip("-") + ending

    def check_fits(self, hardware: Hardware) -> None:
        if (wanted := self.recipe.cluster.devices_per_node) > hardware.devices_per_node:
            raise InputError(
                f"cluster.devices_per_node is {wanted}, and such a node has "
                f"{hardware.devices_per_node}."
            )


def bundle(recipe: Recipe, relative_to: Path, deadline_minutes: int | None = None) -> Bundle:
    """Bundles a recipe. A relative run.dir goes under `relative_to`, which outlasts the job."""
    recipe.data.require_python_tables()
    if config := published_config(recipe.model.path):
        check_recipe(recipe, config)
    run_dir = relative_to / Path(recipe.run.dir or "").expanduser()
    tree = recipe.model_dump(mode="json", exclude_defaults=True)
    tree["algorithm"] = {"name": recipe.algorithm.name} | tree.get("algorithm", {})
    tree["cluster"] = tree.get("cluster", {}) | {"launcher": "ray"}
    tree["run"]["dir"] = str(run_dir)
    if deadline_minutes:  # the scheduler's clock also runs while the nodes start
        limit = deadline_minutes - min(deadline_minutes / 4, START_MINUTES)
        tree["run"]["max_minutes"] = min(limit, recipe.run.max_minutes or limit)
    files: dict[str, str] = {}
    reward = tree.get("reward", {})
    for number, term in enumerate((reward, *reward.get("extra", ()))):
        file, marker, function = term.get("function", "").rpartition(":")
        if marker:
            main, folder = Path(file), f"reward-{number}"
            for path in _with_neighbours(main):
                files[f"{folder}/{path.relative_to(main.parent)}"] = _read(path)
            term["function"] = f"{folder}/{main.name}:{function}"
    if template := recipe.data.chat_template:
        files[TEMPLATE_FILE] = _read(Path(template), "data.chat_template")
        tree["data"]["chat_template"] = TEMPLATE_FILE
    return Bundle(recipe, run_dir, {RECIPE_FILE: dump_yaml(tree), **files})


def _with_neighbours(main: Path) -> list[Path]:
    """Returns the file, and the modules and packages beside it that it imports, directly or not."""
    found = [main]
    for file in found:
        for name in _imported_by(file):
            package = sorted((main.parent / name).rglob("*.py"))
            candidates = (main.parent / f"{name}.py", *package)
            found += [path for path in candidates if path.is_file() and path not in found]
    return found


def _imported_by(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(_read(file))
    except SyntaxError as error:
        raise InputError(f"{file} does not load: {error}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _read(file: Path, what: str = "The reward's file") -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{what} {file} cannot be read: {error}") from None

"""Bundles a job's files: the resolved recipe, the user's code and its chat template."""

import ast
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from galley.errors import InputError
from galley.family import Config, ModelFamily
from galley.family.discovery import published_config
from galley.hardware import Hardware
from galley.plan.checks import check_recipe, check_teacher
from galley.plan.dimensions import Dimensions
from galley.plan.vocabularies import check_known_tokenizers
from galley.recipe import Recipe
from galley.recipe.files import dump_yaml
from galley.recipe.paths import SCRIPT_ENDINGS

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

    @property
    def warnings(self) -> list[str]:
        """Names each script of an MCP server's command that does not go with the job."""
        commands = (server for server in self.recipe.agent.mcp_servers if isinstance(server, list))
        return [
            f"agent.mcp_servers names {word}, which is not sent with the job. The head node must "
            "have it."
            for command in commands
            for word in command
            if word.endswith(SCRIPT_ENDINGS) and word not in _sent_scripts(command)
        ]

    def check_fits(self, hardware: Hardware) -> None:
        if (wanted := self.recipe.cluster.devices_per_node) > hardware.devices_per_node:
            raise InputError(
                f"cluster.devices_per_node is {wanted}, and such a node has "
                f"{hardware.devices_per_node}."
            )


def check_offline(recipe: Recipe) -> tuple[ModelFamily, Config, Dimensions | None] | None:
    """Checks the models that this host knows without a network or the cluster's filesystem.

    If it knows the policy, it returns its family and config, and the sizes of a known teacher.
    """
    teacher, of_teacher = None, recipe.for_teacher
    if of_teacher:
        check_known_tokenizers(recipe.model, of_teacher.model)
        if config := published_config(of_teacher.model.path):
            teacher = check_teacher(of_teacher, config)
    has_adapter = recipe.lora.path is None or Path(recipe.lora.path).exists()
    if has_adapter and (config := published_config(recipe.model.path)):
        return *check_recipe(recipe, config), teacher
    return None


def bundle(recipe: Recipe, relative_to: Path, deadline_minutes: int | None = None) -> Bundle:
    """Bundles a recipe. A relative run.dir goes under `relative_to`, which outlasts the job."""
    recipe.data.require_python_tables()
    check_offline(recipe)
    run_dir = relative_to / Path(recipe.run.dir or "").expanduser()
    tree = recipe.model_dump(mode="json", exclude_defaults=True)
    tree["algorithm"] = {"name": recipe.algorithm.name} | tree.get("algorithm", {})
    if recipe.agent.environment:  # it changes the default of reward.function
        tree["reward"] = {"function": recipe.reward.function} | tree.get("reward", {})
    tree["cluster"] = tree.get("cluster", {}) | {"launcher": "ray"}
    tree["run"]["dir"] = str(run_dir)
    if deadline_minutes:  # the scheduler's clock also runs while the nodes start
        limit = deadline_minutes - min(deadline_minutes / 4, START_MINUTES)
        tree["run"]["max_minutes"] = min(limit, recipe.run.max_minutes or limit)
    files = _add_code(tree)
    if template := recipe.data.chat_template:
        files[TEMPLATE_FILE] = _read(Path(template), "data.chat_template")
        tree["data"]["chat_template"] = TEMPLATE_FILE
    return Bundle(recipe, run_dir, {RECIPE_FILE: dump_yaml(tree), **files})


def _sent_scripts(command: Sequence[str]) -> list[str]:
    """Returns the words of an MCP server's command whose files go with the job.

    A copy could not be run as a program, and only Python's imports can be followed.
    """
    return [word for word in command[1:] if word.endswith(".py") and os.path.isfile(word)]  # noqa: PTH113


def _add_code(tree: dict[str, Any]) -> dict[str, str]:
    """Returns the Python files that a recipe's tree needs, and gives it their paths in the job."""
    files: dict[str, str] = {}
    folders: dict[Path, str] = {}

    def add(file: str) -> str:
        main = Path(file)
        # Files that share a folder go on sharing its modules, with their classes and their state.
        folder = folders.setdefault(main.parent, f"code-{len(folders)}")
        for path in _with_neighbours(main):
            files[f"{folder}/{path.relative_to(main.parent)}"] = _read(path)
        return f"{folder}/{main.name}"

    def sent(reference: str) -> str:
        file, marker, name = reference.rpartition(":")
        return f"{add(file)}:{name}" if marker else reference

    agent, validation = tree.get("agent", {}), tree["data"].get("validation")
    owners = (tree, *(validation.values() if isinstance(validation, dict) else ()))
    rewards = [owner["reward"] for owner in owners if "reward" in owner]
    for section in (*rewards, *(term for each in rewards for term in each.get("extra", ())), agent):
        for key in ("function", "environment"):
            if section.get(key):
                section[key] = sent(section[key])
    if "tools" in agent:
        agent["tools"] = list(map(sent, agent["tools"]))
    for server in agent.get("mcp_servers", ()):
        if isinstance(server, list):
            scripts = _sent_scripts(server)
            server[1:] = [add(word) if word in scripts else word for word in server[1:]]
    return files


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


def _read(file: Path, what: str = "The Python file") -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{what} {file} cannot be read: {error}") from None

"""Finds the paths of local files and folders in a recipe, and makes them absolute."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from galley.recipe.hub_names import BUILT_IN_NAMES, glob_matches, is_glob

DATA_KEYS = {"data.train", "data.train.source", "data.validation", "data.validation.source"}
CODE_KEYS = {
    *("reward.function", "reward.extra.function"),
    *("data.validation.reward.function", "data.validation.reward.extra.function"),
    *("agent.tools", "agent.environment", "agent.function"),
}
COMMAND_KEY = "agent.mcp_servers"
MODEL_KEYS = {"model.path", "algorithm.teacher", "lora.path"}
PATH_KEYS = {*MODEL_KEYS, "data.chat_template", COMMAND_KEY, *DATA_KEYS, *CODE_KEYS}
SCRIPT_ENDINGS = (".py", ".js", ".mjs", ".ts", ".sh")


def map_paths(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """Returns a recipe's tree with `change(key, path)` in place of each text that may be a path.

    The path of `file.py:name` is that of its file. In a command, only a script is a path.
    """
    if isinstance(value, dict) and key == "data.validation" and "source" not in value:
        return {name: map_paths(keys, change, key) for name, keys in value.items()}  # named sets
    if isinstance(value, dict):
        return {k: map_paths(v, change, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
    if isinstance(value, list):
        return [map_paths(item, change, key) for item in value]
    if key not in PATH_KEYS or not isinstance(value, str) or not value:
        return value
    if key == COMMAND_KEY and ("://" in value or not value.endswith(SCRIPT_ENDINGS)):
        return value
    if key not in CODE_KEYS:
        return change(key, value)
    file, marker, function = value.partition(".py:")
    return f"{change(key, f'{file}.py')}:{function}" if marker else value


def absolute_paths(tree: dict[str, Any]) -> list[str]:
    """Returns the absolute paths in a recipe's tree."""
    found: list[str] = []

    def collect(key: str, path: str) -> str:
        found.append(path)
        return path

    map_paths(tree, collect)
    return [path for path in found if path.startswith("/")]


def exists(path: str) -> bool:
    """Returns True if an absolute path names a file or a folder, or is a glob that matches one."""
    # Path.exists raises for a name that is too long, and for a folder that cannot be entered.
    return os.path.exists(path) or (is_glob(path) and bool(glob_matches(path)))  # noqa: PTH110


def anchor_paths(tree: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes absolute each path that exists from `folder`, so that it survives being inherited."""
    anchored: dict[str, Any] = map_paths(tree, partial(_anchor, folder))
    return anchored


def _anchor(folder: Path, key: str, value: str) -> str:
    path = folder.absolute() / os.path.expanduser(value)  # noqa: PTH111 - Path raises on ~unknown
    if (key in DATA_KEYS and value in BUILT_IN_NAMES) or not exists(str(path)):
        return value
    if key in DATA_KEYS and not path.is_dir():
        # The link's name gives the format: in the Hub's cache, it leads to a file without a suffix.
        return str(path.parent.resolve() / path.name)
    return str(path.resolve())

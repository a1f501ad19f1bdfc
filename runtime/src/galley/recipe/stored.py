"""Reads the recipe that a run folder stores, even after the folder was moved or copied.

Its paths are absolute. Each one is looked for where it would be had it moved along with the run.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from galley.errors import InputError
from galley.files import read_json_object, write_json
from galley.recipe.files import parse_yaml
from galley.recipe.paths import absolute_paths, exists, map_paths

RECIPE_FILE, RECORD_FILE, LOCATION_FILE = "recipe.yaml", "run.json", "location.json"


def run_id(folder: Path) -> str | None:
    """Returns the id of the run in a folder, or None if Galley's run.json is not there."""
    found = read_json_object(folder / RECORD_FILE).get("id")
    return found if isinstance(found, str) and re.fullmatch("[0-9a-f]{32}", found) else None


def is_stored_recipe(file: Path) -> bool:
    return file.name == RECIPE_FILE and run_id(file.parent) is not None


def record_location(folder: Path, run_dir: str | None) -> None:
    """Notes where the run is now, and the `run.dir` with which its recipe is stored."""
    write_json(folder / LOCATION_FILE, {"path": str(folder.resolve()), "run_dir": run_dir})


@dataclass(frozen=True)
class StoredRecipe:
    tree: dict[str, Any]
    """The content of recipe.yaml."""
    folder: Path
    """Where the run is now."""
    origin: Path
    """Where the run was when the recipe was stored."""
    names_another_folder: bool
    """True if someone has since changed `run.dir` in the file."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        file, folder = folder / RECIPE_FILE, folder.resolve()
        tree = parse_yaml(file, str(file))
        if not isinstance(tree, dict) or not isinstance(tree.get("run", {}), dict):
            raise InputError(f"{file} must hold sections such as 'model:' and 'run:'.")
        run_dir = tree.get("run", {}).get("dir")
        if isinstance((location := read_json_object(folder / LOCATION_FILE)).get("path"), str):
            return cls(tree, folder, Path(location["path"]), run_dir != location.get("run_dir"))
        origin = _infer_origin(folder, Path(str(run_dir)).expanduser(), absolute_paths(tree))
        return cls(tree, folder, origin, False)

    @property
    def is_copy(self) -> bool:
        return self.origin != self.folder and run_id(self.origin) == run_id(self.folder)

    def locate(self, path: str) -> str:
        """Returns the path that moved along with the run, or the stored one if there is none."""
        if self.origin == self.folder or not path.startswith("/"):
            return path
        moved = os.path.normpath(self.folder / os.path.relpath(path, self.origin))
        return moved if exists(moved) else path

    def relocated(self) -> dict[str, Any]:
        """Returns the tree with `run.dir` and every path as they are now."""
        tree: dict[str, Any] = map_paths(self.tree, lambda key, path: self.locate(path))
        run = tree.get("run", {})
        if self.names_another_folder or Path(str(run.get("dir"))).resolve() == self.folder:
            return tree
        return tree | {"run": run | {"dir": str(self.folder)}}


def _infer_origin(folder: Path, run_dir: Path, paths: list[str]) -> Path:
    """Returns where a run without location.json was. It is `folder` if nothing tells.

    A relative `run.dir` counted from a working directory that was not recorded. That directory is
    one above the recipe's paths: it still holds the run, or what it held now lies around `folder`.
    """
    if run_dir.is_absolute():
        return run_dir.resolve()
    roots = sorted({root for path in paths for root in Path(path).parents})
    root = _working_directory(folder, run_dir)
    if root and root in roots and root / run_dir == folder:
        return folder
    for old in roots:
        if run_id(old / run_dir) == run_id(folder):
            return (old / run_dir).resolve()
    if root and (missing := [Path(path) for path in paths if not exists(path)]):
        for old in roots:
            inside = [path.relative_to(old) for path in missing if path.is_relative_to(old)]
            if inside and all(exists(str(root / path)) for path in inside):
                return old / run_dir
    if run_id(run_dir) == run_id(folder):
        return run_dir.resolve()
    return folder


def _working_directory(folder: Path, run_dir: Path) -> Path | None:
    """Returns the directory from which `folder` is as deep as `run_dir`."""
    depth = len(run_dir.parts)
    if ".." in run_dir.parts or depth >= len(folder.parts):
        return None
    return Path(*folder.parts[: len(folder.parts) - depth])

"""A recipe as a stack of layers (its ancestors, itself, the overrides) and how they merge."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from galley.errors import InputError
from galley.recipe.algorithms import ALGORITHMS, DEFAULT_ALGORITHM
from galley.recipe.files import MOST_LEVELS, find_recipe, parse_yaml
from galley.recipe.hub_names import hub_dataset_names
from galley.recipe.overrides import parse_value
from galley.recipe.paths import anchor_paths
from galley.recipe.schema import ENGINE_KEYS
from galley.recipe.stored import StoredRecipe, is_stored_recipe

Tree = dict[str, Any]

MOST_ANCESTORS = 32
COMMAND_LINE = "the command line"


@dataclass(frozen=True)
class Layer:
    origin: str
    tree: Tree

    def sets(self, key: str) -> bool:
        names = (f"{name}." for name, _ in leaves(self.tree))
        return any(name.startswith(f"{key}.") or key.startswith(name) for name in names)


def file_layer(tree: Any, path: Path) -> Layer:
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold sections such as 'model:' and 'data:'.")
    return Layer(str(path), anchor_paths(_without(tree, "extends"), path.parent))


def file_layers(path: Path, children: Sequence[Path] = ()) -> list[Layer]:
    """The file's ancestors and then the file itself."""
    if path in children:
        chain = " -> ".join(file.name for file in (*children, path))
        raise InputError(f"Recipes extend each other in a circle: {chain}.")
    if len(children) > MOST_ANCESTORS:
        raise InputError(f"{children[0]} has more than {MOST_ANCESTORS} ancestors.")
    is_stored = is_stored_recipe(path)
    tree = StoredRecipe.read(path.parent).relocated() if is_stored else parse_yaml(path, str(path))
    layer, parent = file_layer(tree, path), tree.get("extends")
    if parent is None:
        return [layer]
    if not isinstance(parent, str):
        raise InputError(f"{path}: 'extends' names one recipe, not {parent!r}.")
    try:
        # A user's tiny.yaml that extends "tiny" means the shipped one, not itself.
        parent_path = find_recipe(parent, None if parent == path.stem else path.parent)
    except InputError as error:
        raise InputError(f"{path}: extends: {error}") from None
    return [*file_layers(parent_path, (*children, path)), layer]


def override_layer(overrides: Sequence[str]) -> Layer:
    tree: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(
                f"'{override}' is not an override. Write key=value, as in run.steps=20."
            )
        if key.count(".") >= MOST_LEVELS:
            raise InputError(f"The key {key:.40}... is nested more than {MOST_LEVELS} deep.")
        value = parse_value(text, key)
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = _merge_trees(tree, value)
    return Layer(COMMAND_LINE, anchor_paths(tree, Path()))


def merge(layers: Sequence[Layer]) -> Tree:
    merged: Tree = {}
    for layer in layers:
        for key in _outdated_by(dict(leaves(layer.tree)), dict(leaves(merged))):
            merged = _without(merged, key)
        merged = _merge_trees(_without_stale_data_revisions(merged, layer.tree), layer.tree)
    return merged


def origin_of(key: str, layers: Sequence[Layer]) -> str | None:
    """Of the layer whose value for a leaf survives the merge."""
    if key not in dict(leaves(merge(layers))):
        return None
    return next(layer.origin for layer in reversed(layers) if key in dict(leaves(layer.tree)))


def _outdated_by(values: dict[str, Any], inherited: dict[str, Any]) -> Iterator[str]:
    """Inherited keys that these values leave without a meaning."""
    # Whoever names another model means that model, not random weights in its shape.
    if "model.path" in values:
        yield "model.trim"
        if inherited.get("model.path", values["model.path"]) != values["model.path"]:
            yield "model.revision"
    if "reward.function" in values:
        yield "reward.arguments"
    if values.get("run.epochs") is not None:
        yield "run.steps"
    if "run.steps" in values:
        yield "run.epochs"
    algorithm = inherited.get("algorithm.name", DEFAULT_ALGORITHM)
    if (name := values.get("algorithm.name", algorithm)) != algorithm:
        yield "algorithm"
        if (section := ALGORITHMS.get(str(name))) and not section().needs.rollouts:
            yield from ("rollout", "reward")
    for engine, keys in ENGINE_KEYS.items():
        if values.get("rollout.engine", engine) != engine:
            yield from (f"rollout.{key}" for key in keys)
    for switch, off, dependent in (
        ("data.validation", None, "validation"),
        ("checkpoint.every", None, "checkpoint.keep"),
        ("checkpoint.every", None, "checkpoint.keep_best"),
        ("data.validation", None, "checkpoint.keep_best"),
        ("rollout.placement", "colocated", "rollout.devices"),
        ("cluster.launcher", "local", "cluster.wait_minutes"),
    ):
        if switch in values and values[switch] == off:
            yield dependent


def _without_stale_data_revisions(inherited: Tree, child: Tree) -> Tree:
    """Drops the inherited revision of each Hub dataset that the child replaces.

    Another config or split of the same dataset keeps its revision.
    """
    before, changes = inherited.get("data"), child.get("data")
    if not (isinstance(before, dict) and isinstance(changes, dict) and before.get("revision")):
        return inherited
    revision, after = before["revision"], before | changes
    if isinstance(revision, dict):
        keys = ("train", "validation")
        replaced = _hub_datasets(before, *keys) - _hub_datasets(after, *keys)
        kept = {name: value for name, value in revision.items() if name not in replaced}
    else:
        replaced = _hub_datasets(before, "train") - _hub_datasets(after, "train")
        kept = {} if replaced else revision
    rest: Tree = _without(inherited, "data.revision")
    return _merge_trees(rest, {"data": {"revision": kept}}) if kept else rest


def _hub_datasets(data: Tree, *keys: str) -> set[str]:
    """Names the Hub datasets under these keys of a data section that is not yet validated."""
    values = [data.get(key) for key in keys]
    parts = [part for value in values for part in (value if isinstance(value, list) else [value])]
    return set(hub_dataset_names(p.get("source") if isinstance(p, dict) else p for p in parts))


def _without(tree: Any, key: str) -> Any:
    first, _, rest = key.partition(".")
    if not isinstance(tree, dict):
        return tree
    return {
        k: _without(v, rest) if k == first else v for k, v in tree.items() if rest or k != first
    }


def _merge_trees(parent: Tree, child: Tree) -> Tree:
    merged = dict(parent)
    for key, value in child.items():
        both_sections = isinstance(value, dict) and isinstance(parent.get(key), dict)
        merged[key] = _merge_trees(parent[key], value) if both_sections else value
    return merged


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys with their values."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

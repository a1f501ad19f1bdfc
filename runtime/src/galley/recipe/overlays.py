"""Merges a recipe's overlays, which are its ancestors, its own file and the overrides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from galley.errors import InputError, suggest
from galley.recipe.agent import TOOL_KEYS
from galley.recipe.algorithms import ALGORITHMS, DEFAULT_ALGORITHM
from galley.recipe.data import spelt_out
from galley.recipe.files import MAX_LEVELS, find_recipe, parse_yaml
from galley.recipe.hub_names import hub_dataset_names
from galley.recipe.overrides import parse_value
from galley.recipe.paths import anchor_paths
from galley.recipe.rollout import ENGINE_KEYS, PLACEMENT_KEYS
from galley.recipe.stored import StoredRecipe, is_stored_recipe
from galley.recipe.validation import SAMPLING_KEYS

Tree = dict[str, Any]

MAX_ANCESTORS = 32
COMMAND_LINE = "the command line"


@dataclass(frozen=True)
class Overlay:
    origin: str
    tree: Tree

    def sets(self, key: str) -> bool:
        names = (f"{name}." for name, _ in leaves(self.tree))
        return any(name.startswith(f"{key}.") or key.startswith(name) for name in names)


def file_overlay(tree: Any, path: Path) -> Overlay:
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold sections such as 'model:' and 'data:'.")
    return Overlay(str(path), anchor_paths(_spelt_out(_without(tree, "extends")), path.parent))


def file_overlays(path: Path, children: Sequence[Path] = ()) -> list[Overlay]:
    """Returns an overlay for each of the file's ancestors, and then one for the file itself."""
    if path in children:
        chain = " -> ".join(file.name for file in (*children, path))
        raise InputError(f"Recipes extend each other in a circle: {chain}.")
    if len(children) > MAX_ANCESTORS:
        raise InputError(f"{children[0]} has more than {MAX_ANCESTORS} ancestors.")
    is_stored = is_stored_recipe(path)
    tree = StoredRecipe.read(path.parent).relocated() if is_stored else parse_yaml(path, str(path))
    overlay, parent = file_overlay(tree, path), tree.get("extends")
    if parent is None:
        return [overlay]
    if not isinstance(parent, str):
        raise InputError(f"{path}: 'extends' names one recipe, not {parent!r}.")
    try:
        # A user's tiny.yaml that extends "tiny" means the shipped one, not itself.
        parent_path = find_recipe(parent, None if parent == path.stem else path.parent)
    except InputError as error:
        raise InputError(f"{path}: extends: {error}") from None
    return [*file_overlays(parent_path, (*children, path)), overlay]


def parse_overrides(overrides: Sequence[str]) -> Overlay:
    tree: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(
                f"'{override}' is not an override. Write key=value, as in run.steps=20."
            )
        if key.count(".") >= MAX_LEVELS:
            raise InputError(f"The key {key:.40}... is nested more than {MAX_LEVELS} deep.")
        value = parse_value(text, key)
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = _merge_trees(tree, _spelt_out(value))
    return Overlay(COMMAND_LINE, anchor_paths(tree, Path()))


def _spelt_out(tree: Tree) -> Tree:
    """Expands the short forms of named sets, so that a later overlay can add a key to a set."""
    sets = _named_sets(tree)
    return tree | {"data": tree["data"] | {"validation": spelt_out(sets)}} if sets else tree


def merge(overlays: Sequence[Overlay]) -> Tree:
    merged: Tree = {}
    for overlay in overlays:
        _refuse_dropping_unknown_sets(overlay, merged)
        for key in _outdated_by(dict(leaves(overlay.tree)), dict(leaves(merged))):
            merged = _without(merged, key)
        merged = _merge_trees(_without_stale_data_revisions(merged, overlay.tree), overlay.tree)
    return merged


def _refuse_dropping_unknown_sets(overlay: Overlay, inherited: Tree) -> None:
    known = _named_sets(inherited)
    for name, keys in _named_sets(overlay.tree).items():
        if keys is None and name not in known:
            hint = suggest(name, known) if known else "The recipe has no named sets."
            raise InputError(f"{overlay.origin}: data.validation.{name}: no such set. {hint}")


def _named_sets(tree: Tree) -> Tree:
    match tree:
        case {"data": {"validation": dict(sets)}}:
            return sets
    return {}


def origin_of(key: str, overlays: Sequence[Overlay]) -> str | None:
    """Returns the origin of the overlay whose value for this key survives the merge."""
    if key not in dict(leaves(merge(overlays))):
        return None
    return next(
        overlay.origin for overlay in reversed(overlays) if key in dict(leaves(overlay.tree))
    )


def _outdated_by(values: dict[str, Any], inherited: dict[str, Any]) -> Iterator[str]:
    """Yields the inherited keys that these values leave without a meaning."""
    # Whoever names another model means that model, not random weights in its shape.
    if "model.path" in values:
        yield "model.trim"
        if inherited.get("model.path", values["model.path"]) != values["model.path"]:
            yield "model.revision"
    if "algorithm.teacher" in values:
        yield "algorithm.teacher_trim"
        if inherited.get("algorithm.teacher") != values["algorithm.teacher"]:
            yield "algorithm.teacher_revision"
    yield from _outdated_by_lora(values, inherited)
    if values.get("agent.function") is not None:  # a program has its own tools and prompts
        yield "data.system_prompt"
        yield from (f"agent.{key}" for key in TOOL_KEYS)
    if values.get("rollout.max_staleness"):
        yield "agent.max_stall_seconds"
    if "reward.function" in values:
        yield "reward.arguments"
    for key in values:
        if key.startswith("data.validation.") and key.endswith(".reward.function"):
            yield f"{key.removesuffix('function')}arguments"
    if values.get("run.epochs") is not None:
        yield "run.steps"
    if "run.steps" in values:
        yield "run.epochs"
    algorithm = inherited.get("algorithm.name", DEFAULT_ALGORITHM)
    if (name := values.get("algorithm.name", algorithm)) != algorithm:
        yield "algorithm"
        if (section := ALGORITHMS.get(str(name))) and not section.model_construct().needs.rollouts:
            yield from ("rollout", "agent", "reward", "trainer.routing_replay")
            yield from (f"validation.{key}" for key in SAMPLING_KEYS)
    for engine, keys in ENGINE_KEYS.items():
        if values.get("rollout.engine", engine) != engine:
            yield from (f"rollout.{key}" for key in keys)
    if (inherited.get("rollout.engine"), values.get("rollout.engine")) == ("vllm", "builtin"):
        yield from (f"rollout.{key}" for key in PLACEMENT_KEYS)
    for switch, off, dependent in (
        ("data.validation", None, "validation"),
        *(("validation.temperature", 0, f"validation.{k}") for k in ("samples", "top_k", "top_p")),
        ("checkpoint.every", None, "checkpoint.keep"),
        ("checkpoint.every", None, "checkpoint.keep_best"),
        ("data.validation", None, "checkpoint.keep_best"),
        ("rollout.placement", "colocated", "rollout.devices"),
        ("rollout.placement", "colocated", "rollout.keep_stale_cache"),
        ("rollout.max_staleness", 0, "rollout.keep_stale_cache"),
        ("cluster.launcher", "local", "cluster.wait_minutes"),
    ):
        if switch in values and values[switch] == off:
            yield dependent


def has_lora(values: dict[str, Any]) -> bool:
    return bool(values.get("lora.rank") or values.get("lora.path"))


def _outdated_by_lora(values: dict[str, Any], inherited: dict[str, Any]) -> Iterator[str]:
    was_on, is_on = has_lora(inherited), has_lora(inherited | values)
    if values.get("lora.path"):
        yield "lora"
    if was_on and not is_on:
        yield from ("lora", "rollout.merge_lora")
    if was_on != is_on:  # these name the tensors that train, which are now others
        yield from ("optimizer.lr_scale", "optimizer.no_weight_decay")


def _without_stale_data_revisions(inherited: Tree, child: Tree) -> Tree:
    """Drops the inherited revision of each Hub dataset that the child replaces.

    Another config or split of the same dataset keeps its revision.
    """
    before, changes = inherited.get("data"), child.get("data")
    if not (isinstance(before, dict) and isinstance(changes, dict) and before.get("revision")):
        return inherited
    revision, after = before["revision"], _merge_trees(before, changes)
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
    values = [list(value.values()) if isinstance(value, dict) else value for value in values]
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
    """Yields each value of a nested tree under its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

"""Decides which keys identify a run, and which may change when it resumes."""

import hashlib
import json
import os
from typing import Any

from galley.recipe.model import DEFAULT_ALPHA
from galley.recipe.naming import SHAPE
from galley.recipe.overlays import leaves
from galley.recipe.paths import CODE_KEYS, COMMAND_KEY, DATA_KEYS, map_paths
from galley.recipe.rollout import ENGINE_KEYS, PLACEMENT_KEYS
from galley.recipe.schema import Recipe, Trainer

# These decide how long, how fast and how visibly a run goes, not what it is to learn.
FREE_KEYS = (
    "run.dir",
    "run.steps",
    "run.epochs",
    "run.max_minutes",
    "run.max_restarts",
    "run.profile",
    "checkpoint.",
    "logging.",
    "validation.every",
    "data.max_bad_fraction",
    *(f"rollout.{key}" for keys in (*ENGINE_KEYS.values(), PLACEMENT_KEYS) for key in keys),
    "rollout.max_staleness",
    "algorithm.teacher_layout.",
    "cluster.",
    "agent.workers",
    "agent.host",
    "agent.max_stall_seconds",
    "agent.timeout_seconds",
    "agent.tool_timeout_seconds",
    "reward.workers",
    "reward.max_failure_rate",
    "reward.timeout_seconds",
    *(f"trainer.{key}" for key in Trainer.model_fields if key != "dtype"),
)
# A run resumes with other values of these, but each value gets a default run folder of its own.
NAMED_KEYS = (
    "trainer.backend",
    "trainer.routing_replay",
    "rollout.max_staleness",
    "rollout.keep_stale_cache",
)
UNNAMED_KEYS = tuple(key for key in FREE_KEYS if key not in NAMED_KEYS)
# A change of algorithm hashes all its keys. These count only if set, so that no name changes.
HASHED_IF_SET = ("correction", "importance_floor", "dppo_divergence")
# A mixture is hashed whole. Any other column counts only where it is set, so that no name changes.
HASHED_COLUMNS = ("prompt", "answer", "response", "chosen", "rejected")


def differences(
    old: Recipe, new: Recipe, ignored: tuple[str, ...] = FREE_KEYS
) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each key that differs and is not `ignored`."""
    before, after = (dict(leaves(_comparable(recipe))) for recipe in (old, new))
    return {
        key: (before.get(key), after.get(key))
        for key in sorted(before.keys() | after.keys())
        if not key.startswith(ignored) and before.get(key) != after.get(key)
    }


def without_ignored_columns(recipe: Recipe) -> Recipe:
    """Returns the recipe with no `ignore` in `data.columns`, nor in a training source's own."""
    tree = recipe.model_dump(mode="json")
    for part in (tree["data"], *tree["data"]["train"]):
        if isinstance(part, dict):
            del part["columns"]["ignore"]
    return Recipe.model_validate(tree)


def _comparable(recipe: Recipe) -> dict[str, Any]:
    real = _with_real_paths(recipe.model_dump(mode="json"))
    # A file of code counts by its name, since each submission unpacks it in a new folder.
    code = {*CODE_KEYS, COMMAND_KEY}
    tree: dict[str, Any] = map_paths(
        real, lambda key, path: path.rpartition("/")[2] if key in code else path
    )
    fields = type(recipe.algorithm).model_fields
    for key in fields.keys() & HASHED_IF_SET:
        if tree["algorithm"][key] == fields[key].default:
            del tree["algorithm"][key]
    for key, default in {"alpha": DEFAULT_ALPHA, "targets": "all-linear"}.items():
        if tree["lora"][key] == default:
            tree["lora"][key] = None
    mixture = tree["data"]["train"]
    for part in (part for part in mixture if isinstance(part, dict)):
        part["columns"] = {k: v for k, v in part["columns"].items() if v or k in HASHED_COLUMNS}
    return tree


def _with_real_paths(tree: dict[str, Any]) -> dict[str, Any]:
    """Follows the links to data files, so that each file has one name."""

    def real(key: str, path: str) -> str:
        return os.path.realpath(path) if key in DATA_KEYS and path.startswith("/") else path

    resolved: dict[str, Any] = map_paths(tree, real)
    return resolved


def default_run_dir(name: str, as_written: Recipe | None, recipe: Recipe) -> str:
    """Names the folder for the recipe and its overrides, so each command resumes its own run."""
    name = SHAPE.sub(recipe.cluster.shape, name)
    folder = f"runs/{name.replace('/', '-')}"
    if as_written is None:
        given = recipe.model_dump(
            mode="json", include={"model", "lora", "data"}, exclude_defaults=True
        )
        given["data"].pop("max_bad_fraction", None)
        changes = _with_real_paths(given)
    else:
        changed = differences(as_written, recipe, UNNAMED_KEYS)
        changes = {key: new for key, (_, new) in changed.items()}
    if not changes:
        return folder
    return f"{folder}-{hashlib.sha256(json.dumps(changes).encode()).hexdigest()[:6]}"

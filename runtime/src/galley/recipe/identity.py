"""Which keys make a run the run that it is, and which may change when it resumes."""

import hashlib
import json
from typing import Any

from galley.recipe.layers import leaves
from galley.recipe.naming import SHAPE
from galley.recipe.schema import ENGINE_KEYS, Recipe, Trainer

# These decide how long, how fast and how visibly a run goes, not what it learns.
FREE_KEYS = (
    "run.dir",
    "run.steps",
    "run.max_minutes",
    "run.max_restarts",
    "run.profile",
    "checkpoint.",
    "logging.",
    "validation.every",
    *(f"rollout.{key}" for keys in ENGINE_KEYS.values() for key in keys),
    "cluster.",
    "reward.workers",
    "reward.timeout_seconds",
    *(f"trainer.{key}" for key in Trainer.model_fields if key not in ("backend", "dtype")),
)


def differences(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    """The keys that matter and differ, each with its old and new value."""
    before, after = (dict(leaves(_comparable(recipe))) for recipe in (old, new))
    return {
        key: (before.get(key), after.get(key))
        for key in sorted(before.keys() | after.keys())
        if not key.startswith(FREE_KEYS) and before.get(key) != after.get(key)
    }


def _comparable(recipe: Recipe) -> dict[str, Any]:
    """A reward's file counts by its name, since each submission unpacks it in a new folder."""
    tree = recipe.model_dump(mode="json")
    for term in (tree["reward"], *tree["reward"]["extra"]):
        term["function"] = term["function"].rpartition("/")[2]
    return tree


def default_run_dir(name: str, as_written: Recipe | None, recipe: Recipe) -> str:
    """Overrides that matter get a folder of their own, so each command resumes its own run."""
    name = SHAPE.sub(recipe.cluster.shape, name)
    folder = f"runs/{name.replace('/', '-')}"
    if as_written is None:
        changes = recipe.model_dump(mode="json", include={"model", "data"}, exclude_defaults=True)
    else:
        changes = {key: new for key, (_, new) in differences(as_written, recipe).items()}
    if not changes:
        return folder
    return f"{folder}-{hashlib.sha256(json.dumps(changes).encode()).hexdigest()[:6]}"

"""Galley post-trains language models with reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING

from galley.errors import InputError, RunError

if TYPE_CHECKING:
    from galley.api import train
    from galley.recipe import Recipe, load_recipe
    from galley.session import Session
    from galley.trainer.loss import Loss

__all__ = ["InputError", "Loss", "Recipe", "RunError", "Session", "load_recipe", "train"]

# Imported on first use, since the schema takes longer to load than all of `galley --help`.
_HOMES = {
    "Loss": "galley.trainer.loss",
    "Session": "galley.session",
    "Recipe": "galley.recipe",
    "load_recipe": "galley.recipe",
    "train": "galley.api",
}
_SUBMODULES = ("family", "layers", "rewards")


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return import_module(f"galley.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'galley' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

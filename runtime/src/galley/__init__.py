"""Galley post-trains language models with reinforcement learning."""

from galley.api import train
from galley.errors import InputError, RunError
from galley.recipe import Recipe, load_recipe

__all__ = ["InputError", "Recipe", "RunError", "load_recipe", "train"]

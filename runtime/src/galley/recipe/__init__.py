"""Loads and validates recipes, with inheritance and overrides. Nothing here imports torch."""

from galley.recipe.loading import load_recipe
from galley.recipe.schema import Recipe

__all__ = ["Recipe", "load_recipe"]

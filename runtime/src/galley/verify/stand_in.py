"""The small model that stands in for a recipe's own."""

from galley.model.locate import model_config
from galley.plan.miniature import miniature
from galley.recipe import Recipe
from galley.run.job import check_recipe


def stand_in(recipe: Recipe) -> Recipe:
    """The layout is checked against the real model first, which the small one could flatter."""
    config = model_config(recipe.model.path)
    check_recipe(recipe, config)
    return miniature(recipe, config)

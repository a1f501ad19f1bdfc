"""Scales a recipe down to a small model and to this host, and keeps its layout."""

from galley.model.locate import model_config
from galley.plan.checks import check_recipe
from galley.plan.miniature import miniature
from galley.plan.placement import Placement
from galley.recipe import Recipe
from galley.recipe.schema import ENGINE_KEYS, Cluster, Rollout
from galley.run.folder import with_recorded_commits


def scaled_down(recipe: Recipe) -> Recipe:
    """Checks the layout on the real model, whose faults a small one may hide, and shrinks it."""
    recipe = with_recorded_commits(recipe)
    config = model_config(recipe.model.path, recipe.model.revision)
    check_recipe(recipe, config)
    small = miniature(recipe, config)
    return small.model_copy(update={"cluster": small.cluster.model_copy(update={"platforms": []})})


def without_vllm(small: Recipe) -> Recipe:
    """Returns the recipe with the built-in sampler, and the same number of trainer ranks."""
    kept = small.rollout.model_dump(exclude={"engine", *ENGINE_KEYS["vllm"]})
    ranks = {"devices_per_node": Placement.of(small).trainer_devices}
    cluster = small.cluster.model_copy(update=ranks)
    return small.model_copy(update={"rollout": Rollout(**kept), "cluster": cluster})


def without_ray(small: Recipe) -> Recipe:
    cluster = Cluster(**small.cluster.model_dump(exclude={"launcher", "wait_minutes"}))
    return small.model_copy(update={"cluster": cluster})

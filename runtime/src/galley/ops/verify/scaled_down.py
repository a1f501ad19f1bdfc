"""A recipe scaled down to a small model and to this host, with its layout kept."""

from galley.model.locate import model_config
from galley.plan.checks import check_recipe
from galley.plan.miniature import miniature
from galley.plan.placement import Placement
from galley.recipe import Recipe
from galley.recipe.schema import ENGINE_KEYS, Cluster, Rollout
from galley.run.folder import with_recorded_commits


def scaled_down(recipe: Recipe) -> Recipe:
    """The layout is checked against the real model first, which the small one could flatter."""
    recipe = with_recorded_commits(recipe)
    config = model_config(recipe.model.path, recipe.model.revision)
    check_recipe(recipe, config)
    small = miniature(recipe, config)
    return small.model_copy(update={"cluster": small.cluster.model_copy(update={"platforms": []})})


def without_vllm(small: Recipe) -> Recipe:
    """The trainer keeps its ranks."""
    kept = small.rollout.model_dump(exclude={"engine", *ENGINE_KEYS["vllm"]})
    ranks = {"devices_per_node": Placement.of(small).trainer_devices}
    cluster = small.cluster.model_copy(update=ranks)
    return small.model_copy(update={"rollout": Rollout(**kept), "cluster": cluster})


def without_ray(small: Recipe) -> Recipe:
    cluster = Cluster(**small.cluster.model_dump(exclude={"launcher", "wait_minutes"}))
    return small.model_copy(update={"cluster": cluster})

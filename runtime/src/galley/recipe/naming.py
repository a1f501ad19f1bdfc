"""Names a cluster recipe <algorithm>-<model>-<N>n<D>d-<backend>[-<layout>][-<modifier>]."""

import re
from pathlib import Path

from galley.recipe.schema import Recipe

SHAPE = re.compile(r"(?<=-)\d+n\d+d\b")
DEGREES = ("tp", "pp", "vpp", "cp", "ep", "etp")


def is_cluster_recipe(name: str, recipe: Recipe) -> bool:
    return bool(recipe.cluster.platforms or SHAPE.search(name))


def derived_name(recipe: Recipe) -> str:
    trainer = recipe.trainer
    layout = "".join(
        f"{key}{getattr(trainer, key)}" for key in DEGREES if getattr(trainer, key) > 1
    )
    model = Path(recipe.model.path).name.lower()
    parts = (recipe.algorithm.name, model, recipe.cluster.shape, trainer.backend, layout)
    return "-".join(filter(None, parts))


def name_agrees(name: str, recipe: Recipe) -> bool:
    modifier = rf"(-(?!({'|'.join(DEGREES)})\d)[a-z][a-z0-9]*)*"
    return re.fullmatch(re.escape(derived_name(recipe)) + modifier, name) is not None

"""Checks a recipe against its model's config, before any weights are fetched."""

import logging

from galley.errors import InputError
from galley.family import Config, ModelFamily, expert_count
from galley.family.discovery import family_serving
from galley.family.shrink import shrink
from galley.family.tensors import context_length, text_config
from galley.plan.layout import check_layout
from galley.plan.parameter_groups import param_groups
from galley.plan.placement import Placement
from galley.recipe import Recipe

logger = logging.getLogger(__name__)


def check_recipe(recipe: Recipe, full_config: Config) -> tuple[ModelFamily, Config]:
    """Returns the family, and the config of the text model that would train."""
    family, config = family_serving(full_config, recipe.model.path), text_config(full_config)
    try:
        if trim := recipe.model.trim:
            division = recipe.division
            config = shrink(
                family, config, layers=trim.layers, params=trim.params, division=division
            )
        _check_text_model(recipe, config)
        param_groups(recipe.optimizer, family.tensors(config))
    except KeyError as key:
        raise InputError(f"The config.json of {recipe.model.path} lacks the key {key}.") from None
    return family, config


def _check_text_model(recipe: Recipe, config: Config) -> None:
    check_layout(Placement.of(recipe), recipe.trainer, config)
    if recipe.model.router_aux_loss_coef and not expert_count(config):
        raise InputError(
            f"model.router_aux_loss_coef has no effect: {recipe.model.path} has no experts."
        )
    prompt, response = recipe.data.max_prompt_tokens, recipe.longest_response
    context = context_length(config)
    if context and prompt + response > context:
        raise InputError(
            f"data.max_prompt_tokens + the longest response = {prompt} + {response} is more than "
            f"the {context} positions that {recipe.model.path} has. Lower one of them."
        )
    scaling, rope = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if scaling and "rope_theta" in rope and not {"rope_theta"} & {*scaling, *config}:
        logger.warning(
            "The config of %s has rope_scaling beside rope_parameters, so transformers loses its "
            "rope_theta. Move the keys of rope_scaling into rope_parameters.",
            recipe.model.path,
        )

"""Checks a recipe against its model's config, before any weights are fetched."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from galley.errors import InputError
from galley.family import Config, ModelFamily, expert_count
from galley.family.discovery import family_serving
from galley.family.shrink import shrink
from galley.family.tensors import context_length, text_config
from galley.plan.dimensions import Dimensions
from galley.plan.layout import check_layout
from galley.plan.parameter_groups import param_groups
from galley.plan.peft_folder import adapter_of
from galley.plan.placement import Placement
from galley.recipe import Recipe

logger = logging.getLogger(__name__)


def check_recipe(recipe: Recipe, full_config: Config) -> tuple[ModelFamily, Config]:
    """Returns the family, and the config of the text model that would train."""
    with _explaining_missing_keys(recipe):
        family, config = _checked_text_model(recipe, full_config)
        adapter = adapter_of(recipe, family, config)
        param_groups(recipe.optimizer, adapter.tensors if adapter else family.tensors(config))
    uses_experts = {
        "model.router_aux_loss_coef": recipe.model.router_aux_loss_coef,
        "trainer.routing_replay": recipe.trainer.routing_replay,
    }
    for key, value in uses_experts.items():
        if value and not expert_count(config):
            raise InputError(f"{key} has no effect: {recipe.model.path} has no experts.")
    return family, config


def check_teacher(for_teacher: Recipe, full_config: Config) -> Dimensions:
    """Checks `Recipe.for_teacher` against the teacher's config, and returns that model's sizes."""
    try:
        with _explaining_missing_keys(for_teacher):
            return Dimensions.of(*_checked_text_model(for_teacher, full_config))
    except InputError as error:
        text = re.sub(r"\btrainer\.(?=tp|pp|cp|ep)", "algorithm.teacher_layout.", str(error))
        raise InputError(f"algorithm.teacher: {text}") from None


@contextmanager
def _explaining_missing_keys(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except KeyError as key:
        raise InputError(f"The config.json of {recipe.model.path} lacks the key {key}.") from None


def _checked_text_model(recipe: Recipe, full_config: Config) -> tuple[ModelFamily, Config]:
    family, config = family_serving(full_config, recipe.model.path), text_config(full_config)
    if trim := recipe.model.trim:
        division = recipe.division
        config = shrink(family, config, layers=trim.layers, params=trim.params, division=division)
    _check_text_model(recipe, config)
    return family, config


def _check_text_model(recipe: Recipe, config: Config) -> None:
    check_layout(Placement.of(recipe), recipe.trainer, config)
    prompt = recipe.data.max_prompt_tokens
    response = recipe.longest_sequence - prompt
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

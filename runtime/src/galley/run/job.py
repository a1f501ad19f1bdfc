"""Assembles a job from a recipe: the cheap checks first, the workers last."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from galley.algorithms.base import Job
from galley.data.audit import audit
from galley.data.prompts import open_prompts
from galley.data.stream import PromptStream
from galley.errors import InputError
from galley.family import Config, expert_count
from galley.family.discovery import family_serving
from galley.family.shrink import shrink
from galley.family.tensors import text_config
from galley.model.locate import model_config
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.model.trim import trim_model
from galley.plan.layout import check_layout
from galley.platform import Platform, detect_platform
from galley.recipe import Recipe
from galley.recipe.algorithms import Offline, Ppo
from galley.rewards.scorer import Scorer
from galley.trainer.parameter_groups import treatments
from galley.trainer.workers import start_workers

logger = logging.getLogger(__name__)


def open_source(recipe: Recipe, trimmed_folder: Path, *, revealing: bool = False) -> SourceModel:
    model = recipe.model
    if model.trim is None:
        return SourceModel.open(model.path)
    if not trimmed_folder.exists():
        seed, division = recipe.run.seed, recipe.trainer.division
        trim_model(
            model.path,
            model.trim,
            trimmed_folder,
            seed=seed,
            division=division,
            revealing=revealing,
        )
    return SourceModel.open(str(trimmed_folder))


@contextmanager
def open_job(
    recipe: Recipe, trimmed_folder: Path, platform: Platform | None = None
) -> Iterator[Job]:
    if recipe.cluster.nodes > 1:
        raise InputError(
            f"The local launcher has one host, and cluster.nodes is {recipe.cluster.nodes}. "
            "'--rehearse' runs all the ranks here, on the CPU."
        )
    platform = platform or detect_platform()
    with ExitStack() as stack:
        scorer = stack.enter_context(closing(Scorer(recipe.reward)))
        if not isinstance(recipe.algorithm, Offline):
            scorer.start()
        if recipe.model.trim and trimmed_folder.exists():  # perhaps trimmed for another layout
            _check_text_model(recipe, SourceModel(trimmed_folder).text_config)
        else:
            check_recipe(recipe, model_config(recipe.model.path))
        source = open_source(recipe, trimmed_folder)
        tokenizer = ChatTokenizer(source, recipe.data.chat_template_kwargs)
        train, held_out = open_prompts(recipe, tokenizer)
        validation = audit(train, held_out, scorer.check)
        workers = start_workers(platform, recipe.trainer, recipe.cluster, source)
        stack.callback(workers.close)
        stream = PromptStream(train, recipe.run.seed)
        yield Job(recipe, source, tokenizer, stream, validation, scorer, workers)


def check_recipe(recipe: Recipe, full_config: Config) -> None:
    """What a model's config alone can refuse, before its weights are fetched."""
    family, config = family_serving(full_config, recipe.model.path), text_config(full_config)
    try:
        if trim := recipe.model.trim:
            division = recipe.trainer.division
            config = shrink(
                family, config, layers=trim.layers, params=trim.params, division=division
            )
        _check_text_model(recipe, config)
        treatments(recipe.optimizer, family.tensors(config))
    except KeyError as key:
        raise InputError(f"The config.json of {recipe.model.path} lacks the key {key}.") from None


def _check_text_model(recipe: Recipe, config: Config) -> None:
    check_layout(recipe.trainer, recipe.cluster.devices, config)
    if (
        isinstance(recipe.algorithm, Ppo)
        and recipe.algorithm.critic_warmup_steps >= recipe.run.steps > 0
    ):
        logger.warning(
            "All of run.steps go to the critic's warm-up, so the policy will not change."
        )
    if recipe.model.router_aux_loss_coef and not expert_count(config):
        raise InputError(
            f"model.router_aux_loss_coef has no effect: {recipe.model.path} has no experts."
        )
    prompt, response = recipe.data.max_prompt_tokens, recipe.longest_response
    context = config.get("max_position_embeddings")
    if context and prompt + response > context:
        raise InputError(
            f"data.max_prompt_tokens + the longest response = {prompt} + {response} is more than "
            f"the {context} positions that {recipe.model.path} has. Lower one of them."
        )

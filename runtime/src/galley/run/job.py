"""Assembles a job from a recipe: the cheap checks first, the workers last."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from galley.algorithms.base import Job
from galley.cluster.in_process import InProcessGroup
from galley.data.audit import audit
from galley.data.prompts import open_prompts
from galley.data.stream import PromptStream
from galley.errors import InputError
from galley.family import expert_count
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.model.trim import trim_model
from galley.platform import detect_platform
from galley.recipe import Recipe
from galley.rewards.scorer import Scorer


def open_source(recipe: Recipe, trimmed_folder: Path) -> SourceModel:
    if recipe.model.trim is None:
        return SourceModel.open(recipe.model.path)
    if not trimmed_folder.exists():
        trim_model(recipe.model.path, recipe.model.trim, trimmed_folder, seed=recipe.run.seed)
    return SourceModel.open(str(trimmed_folder))


@contextmanager
def open_job(recipe: Recipe, trimmed_folder: Path) -> Iterator[Job]:
    platform = detect_platform()
    scorer = Scorer(recipe.reward)
    source = open_source(recipe, trimmed_folder)
    _check_against_model(recipe, source)
    tokenizer = ChatTokenizer(source, recipe.data.chat_template_kwargs)
    train, held_out = open_prompts(recipe.data, tokenizer, recipe.validation.rows)
    validation = audit(train, held_out, scorer.check)
    stream = PromptStream(train, recipe.run.seed)
    with closing(InProcessGroup(platform)) as workers:
        yield Job(recipe, source, tokenizer, stream, validation, scorer, workers)


def _check_against_model(recipe: Recipe, source: SourceModel) -> None:
    if recipe.model.router_aux_loss_coef and not expert_count(source.text_config):
        raise InputError(
            f"model.router_aux_loss_coef has no effect: {recipe.model.path} has no experts."
        )
    prompt, response = recipe.data.max_prompt_tokens, recipe.rollout.max_new_tokens
    context = source.text_config.get("max_position_embeddings")
    if context and prompt + response > context:
        raise InputError(
            f"data.max_prompt_tokens + rollout.max_new_tokens = {prompt} + {response} is more than "
            f"the {context} positions that {recipe.model.path} has. Lower one of them."
        )

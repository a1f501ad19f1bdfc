"""Reads a recipe's data with its tokenizer and its reward, and without the model's weights."""

from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from galley.data.encoding import Prompt
from galley.data.prompts import FIRST_ROWS, PromptSet, open_prompts
from galley.data.stream import PromptStream
from galley.data.survey import survey
from galley.errors import InputError
from galley.files import write_json
from galley.model.chatml import write_chatml_tokenizer
from galley.model.locate import COMPANION_FILES, model_config, model_folder
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.packing.batch import Sample
from galley.packing.microbatches import plan_microbatches
from galley.packing.tree import PrefixTree
from galley.plan.placement import Placement
from galley.recipe import Recipe
from galley.rewards.scorers import Scorers
from galley.run.folder import with_recorded_commits
from galley.run.inputs import scorers_for, start_scorers, tokenizer_for
from galley.tools.toolbox import Toolbox, open_toolbox


def survey_data(recipe: Recipe) -> dict[str, Any]:
    recipe = with_recorded_commits(recipe)
    train, validation, scorers = open_rows(recipe)
    with closing(scorers):
        start_scorers(recipe, scorers)
        for each in scorers if not recipe.agent.environment else ():
            each.refuse_rewards_of_environments()
        scorer = scorers.training

        def score(prompts: list[Prompt]) -> list[bool]:
            failing = {id(prompt) for prompt in scorer.failing_references(prompts)}
            return [id(prompt) not in failing for prompt in prompts]

        # An agent's rewards may need more than a reference answer to give full marks.
        judges_answers = not scorer.agent_scoring.replaces_function and (
            recipe.reward.terms[0].is_built_in or not recipe.agent.is_set
        )
        found = survey(train, validation, score if judges_answers else None)
        if recipe.agent.is_set and not recipe.agent.function:
            found |= _tool_tokens(train[0])
        found["fields"] = " ".join(map(describe_fields, train))
        with suppress(InputError):  # the survey has counted the rows that leave no step to take
            found |= _sharing(recipe, train)
        return found


def open_rows(recipe: Recipe) -> tuple[list[PromptSet], list[PromptSet], Scorers]:
    """Opens the training and validation rows as a run would, with the scorers that check them."""
    with open_toolbox(recipe.agent) as toolbox:
        tokenizer, scorers = _open_tokenizer(recipe, toolbox), scorers_for(recipe, toolbox)
    return *open_prompts(recipe, tokenizer, scorers.check, agent_tools=toolbox.schemas), scorers


def _tool_tokens(part: PromptSet) -> dict[str, Any]:
    """Counts what the tools' schemas add to the first row's prompt."""
    prompt = next(filter(None, map(part.read, range(min(len(part), FIRST_ROWS)))), None)
    if prompt is None:
        return {}
    others = dict(prompt.template_arguments)
    tools = others.pop("tools", ())
    without = part.tokenizer.encode(part.tokenizer.template.render(prompt.messages, others))
    return {"tool schemas": {"tools": len(tools), "tokens": len(prompt.tokens) - len(without)}}


def _sharing(recipe: Recipe, train: Sequence[PromptSet]) -> dict[str, Any]:
    """Counts the first step's tokens: all, each shared one once, and as the trainer computes them.

    A rollout's responses are not known yet. Placeholders of full length stand in for them while
    micro-batches are planned, and are left out of the counts.
    """
    needs, settings = recipe.algorithm.needs, recipe.trainer
    samples: list[Sample] = []
    for row in PromptStream(train, recipe.run.seed).take(recipe.rows_per_step):
        samples += row.samples
        for _ in range(recipe.samples_per_row if needs.rollouts else 0):
            response = np.broadcast_to(len(samples), recipe.longest_response)
            samples.append(Sample(prompt=row.tokens, response=response, loss_mask=response >= 0))
    unknown = sum(sample.own_tokens for sample in samples) if needs.rollouts else 0
    tokens = computed = sum(sample.input_tokens for sample in samples) - unknown
    tree = PrefixTree.of(samples, settings.tokens_per_microbatch)
    if settings.packing:
        shares = plan_microbatches(
            tree,
            settings.tokens_per_microbatch,
            packing=True,
            ranks=Placement.of(recipe).trainer_devices // settings.replica_size,
            stages=settings.pp,
            count_multiple=settings.microbatch_count_multiple,
            unit=2 if needs.data == "preferences" else 1,
        )
        computed = sum(tree.select(part).tokens for share in shares for part in share) - unknown
    counts = {"all": tokens, "distinct": tree.tokens - unknown, "computed": computed}
    return {f"first step's {'prompt ' * needs.rollouts}tokens": counts}


def _open_tokenizer(recipe: Recipe, toolbox: Toolbox) -> ChatTokenizer:
    """Opens the tokenizer that a run of the recipe would have, and fetches no weights."""
    model, trim = recipe.model, recipe.model.trim
    if not (trim and (trim.weights == "random" or trim.params)):
        folder = model_folder(model.path, COMPANION_FILES, revision=model.revision)
        return tokenizer_for(SourceModel(folder), recipe, toolbox)
    with TemporaryDirectory() as scratch:
        write_chatml_tokenizer(Path(scratch))
        write_json(Path(scratch, "config.json"), model_config(model.path, model.revision))
        return tokenizer_for(SourceModel(Path(scratch)), recipe, toolbox)


def describe_fields(part: PromptSet) -> str:
    fields = f"Of {part.name}, Galley {part.encoder.report.describe()}."
    if part.recipe.agent.reads_rows:
        fields += " The agent may add to a prompt as it runs, which is not shown or counted here."
    return fields

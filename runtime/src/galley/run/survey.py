"""Reads a recipe's data with its tokenizer and its reward, and without the model's weights."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from galley.data.encoding import Prompt
from galley.data.prompts import PromptSet, open_prompts
from galley.data.survey import survey
from galley.files import write_json
from galley.model.chatml import write_chatml_tokenizer
from galley.model.locate import COMPANION_FILES, model_config, model_folder
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.recipe import Recipe
from galley.rewards.scorer import Scorer
from galley.run.folder import with_recorded_commits


def survey_data(recipe: Recipe) -> dict[str, Any]:
    recipe = with_recorded_commits(recipe)
    with closing(Scorer(recipe.reward)) as scorer:

        def score(prompts: list[Prompt]) -> list[bool]:
            scorer.start()
            failing = {id(prompt) for prompt in scorer.failing_references(prompts)}
            return [id(prompt) not in failing for prompt in prompts]

        train, validation = open_prompts(recipe, open_tokenizer(recipe), scorer.check)
        found = survey(train, validation, score)
        return found | {"fields": " ".join(map(describe_fields, train))}


def open_tokenizer(recipe: Recipe) -> ChatTokenizer:
    """Opens the tokenizer that a run of the recipe would have, and fetches no weights."""
    model, trim = recipe.model, recipe.model.trim
    if not (trim and (trim.weights == "random" or trim.params)):
        folder = model_folder(model.path, COMPANION_FILES, revision=model.revision)
        return ChatTokenizer.open(SourceModel(folder), recipe.data)
    with TemporaryDirectory() as scratch:
        write_chatml_tokenizer(Path(scratch))
        write_json(Path(scratch, "config.json"), model_config(model.path, model.revision))
        return ChatTokenizer.open(SourceModel(Path(scratch)), recipe.data)


def describe_fields(part: PromptSet) -> str:
    return f"Of {part.name}, Galley {part.encoder.report.describe()}."

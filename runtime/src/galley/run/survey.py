"""Reads a recipe's data with its tokenizer and its reward, and without the model's weights."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from galley.data.encoding import Prompt
from galley.data.prompts import open_prompts
from galley.data.survey import survey
from galley.files import write_json
from galley.model.chatml import write_chatml_tokenizer
from galley.model.locate import COMPANION_FILES, model_config, model_folder
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.recipe import Recipe
from galley.rewards.scorer import Scorer
from galley.rewards.text import reference_answer
from galley.run.folder import with_recorded_commits

THOUGHT = "</think>"


def survey_data(recipe: Recipe) -> dict[str, Any]:
    recipe = with_recorded_commits(recipe)
    with TemporaryDirectory() as scratch, closing(Scorer(recipe.reward)) as scorer:
        folder, model, trim = Path(scratch), recipe.model, recipe.model.trim
        if trim and (trim.weights == "random" or trim.params):
            write_chatml_tokenizer(folder)
            write_json(folder / "config.json", model_config(model.path, model.revision))
        else:
            folder = model_folder(model.path, COMPANION_FILES, revision=model.revision)
        tokenizer = ChatTokenizer(SourceModel(folder), recipe.data.chat_template_kwargs)

        def score(prompts: list[Prompt]) -> list[bool]:
            scorer.start()
            for prompt in prompts:
                scorer.check(prompt)
            answers = [
                (p, THOUGHT * p.opens_thinking + _as_response(recipe, p), True) for p in prompts
            ]
            return [score.correct for score in scorer.score(answers)]

        return survey(*open_prompts(recipe, tokenizer), score)


def _as_response(recipe: Recipe, prompt: Prompt) -> str:
    """A bare formula is an answer only as a model would give it: in a box."""
    if recipe.reward.function != "math_answer":
        return str(prompt.row["answer"])
    answer = reference_answer(prompt.row)
    return answer if "####" in answer or "\\boxed" in answer else f"\\boxed{{{answer.strip('$')}}}"

"""Writes and reads the folder in which `galley eval` keeps its result. It needs no torch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from galley.errors import InputError
from galley.files import read_json, write_json
from galley.journal import append_to_journal, with_nulls
from galley.recipe import Recipe
from galley.run.folder import refuse_newer

FORMAT = 1
RESULT_FILE, SAMPLES_FILE = "result.json", "samples.jsonl"


@dataclass(frozen=True)
class SetSettings:
    """Says how a validation set was sampled and scored."""

    name: str | None
    prompts: int
    samples: int
    temperature: float
    top_k: int | None
    top_p: float
    max_new_tokens: int
    rewards: list[str]

    @classmethod
    def of(cls, name: str | None, prompts: int, recipe: Recipe) -> Self:
        """Reads the settings from the recipe that `Recipe.for_validation` gives for the set."""
        keys = recipe.rollout
        sampling = keys.temperature, keys.top_k, keys.top_p, keys.max_new_tokens
        rewards = [term.label for term in recipe.reward.terms]
        return cls(name, prompts, keys.samples_per_prompt, *sampling, rewards)


@dataclass(frozen=True)
class Evaluation:
    model: str
    """Names the model for a reader."""
    step: int
    sets: list[SetSettings]
    metrics: dict[str, float]
    recipe: dict[str, Any]


def write_evaluation(
    folder: Path, evaluation: Evaluation, samples: Iterable[Mapping[str, Any]]
) -> None:
    content = {"format": FORMAT, **asdict(evaluation)}
    write_json(folder / RESULT_FILE, content | {"metrics": with_nulls(evaluation.metrics)})
    place = {"step": evaluation.step, "split": "val"}
    append_to_journal(folder / SAMPLES_FILE, ({**place, **line} for line in samples))
    # With this file, `galley report` takes the folder for a run of one step.
    append_to_journal(folder / "metrics.jsonl", [{"step": evaluation.step, **evaluation.metrics}])


def read_evaluation(folder: Path) -> Evaluation:
    if not (file := folder / RESULT_FILE).is_file():
        raise InputError(f"{folder} has no {RESULT_FILE}. Name a folder that 'galley eval' wrote.")
    try:
        content = read_json(file)
        refuse_newer(content["format"], FORMAT, file)
        sets = [SetSettings(**keys) for keys in content["sets"]]
        metrics = {k: math.nan if v is None else v for k, v in content["metrics"].items()}
        return Evaluation(content["model"], content["step"], sets, metrics, dict(content["recipe"]))
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{file} is not a result of 'galley eval', or it is damaged.") from None

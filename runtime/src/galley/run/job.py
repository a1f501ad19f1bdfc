"""Assembles a job from a recipe: the cheap checks first, the workers last."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from galley.algorithms.base import Job
from galley.data.audit import audit
from galley.data.encoding import Prompt
from galley.data.epochs import with_steps
from galley.data.prompts import SAMPLED_ROWS, PromptSet, open_prompts
from galley.data.stream import PromptStream
from galley.model.locate import model_config, read_config
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.model.trim import trim_model
from galley.plan.checks import check_recipe
from galley.plan.placement import Placement
from galley.platform import Platform
from galley.recipe import Recipe
from galley.recipe.algorithms import Offline
from galley.rewards.scorer import Scorer
from galley.run.checkpoints import saved_checkpoints
from galley.run.folder import RunFolder
from galley.run.inputs import hold_inputs
from galley.run.revisions import Pins
from galley.trainer.adaptation import adapt
from galley.trainer.workers import start_workers


def open_source(recipe: Recipe, trimmed_folder: Path, *, revealing: bool = False) -> SourceModel:
    model = recipe.model
    if model.trim is None:
        return SourceModel.open(model.path, model.revision)
    if not trimmed_folder.exists():
        seed, division = recipe.run.seed, recipe.division
        trim_model(
            model.path,
            model.trim,
            trimmed_folder,
            revision=model.revision,
            seed=seed,
            division=division,
            revealing=revealing,
        )
    return SourceModel.open(str(trimmed_folder))


@contextmanager
def open_job(
    recipe: Recipe,
    trimmed_folder: Path,
    *,
    here: Platform | None = None,
    folder: RunFolder | None = None,
) -> Iterator[Job]:
    with ExitStack() as stack:
        scorer = stack.enter_context(closing(Scorer(recipe.reward)))
        if not isinstance(recipe.algorithm, Offline):
            scorer.start()
        recorded = folder.pins if folder else Pins()
        if recipe.model.trim and trimmed_folder.exists():  # perhaps trimmed for another layout
            untrimmed = recipe.model.model_copy(update={"trim": None})
            check_recipe(
                recipe.model_copy(update={"model": untrimmed}), read_config(trimmed_folder)
            )
        else:
            model = recorded.apply(recipe).model
            check_recipe(recipe, model_config(model.path, model.revision))
        pins = recorded.resolve(recipe, has_trimmed_model=trimmed_folder.exists())
        pinned = pins.apply(recipe)
        source = open_source(pinned, trimmed_folder)
        tokenizer = ChatTokenizer.open(source, recipe.data)
        bad_rows_file = folder.bad_rows_file if folder else None
        train, held_out = open_prompts(pinned, tokenizer, scorer.check, bad_rows_file)
        parts, validation = [*train, *held_out], audit(train, held_out)
        scorer.warn_of_failing_references(_spread_prompts(parts))
        if folder:
            resumes = bool(saved_checkpoints(folder.checkpoints))
            if not resumes:  # it starts again, perhaps from another model
                folder.reference_file.unlink(missing_ok=True)
            hold_inputs(folder.inputs_file, resumes, recipe, source, parts, pins, scorer.files)
        recipe = with_steps(recipe, train)
        workers = start_workers(
            Placement.of(recipe),
            recipe.trainer,
            source,
            here=here,
            run_folder=folder.path if folder else None,
        )
        stack.callback(workers.close)
        stream = PromptStream(train, recipe.run.seed)
        adaptation = adapt(workers, source, recipe.trainer.dtype, recipe.rollout.engine == "vllm")
        yield Job(recipe, source, tokenizer, stream, validation, scorer, workers, adaptation)


def _spread_prompts(parts: Sequence[PromptSet]) -> Iterator[Prompt]:
    """Yields an even sample of the user's own rows."""
    for part in (part for part in parts if not part.source.is_task):
        stride = math.ceil(len(part) / SAMPLED_ROWS) or 1
        yield from filter(None, map(part.read, range(0, len(part), stride)))

"""Assembles a job from a recipe: the cheap checks first, the workers last."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from galley.algorithms.base import Job
from galley.data.audit import audit
from galley.data.prompts import open_prompts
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
        tokenizer = ChatTokenizer(source, recipe.data.chat_template_kwargs)
        train, held_out = open_prompts(pinned, tokenizer)
        validation = audit(train, held_out, scorer.check)
        if folder:
            resumes = bool(saved_checkpoints(folder.checkpoints))
            if not resumes:  # it starts again, perhaps from another model
                folder.reference_file.unlink(missing_ok=True)
            hold_inputs(folder.inputs_file, resumes, recipe, source, [*train, *held_out], pins)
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

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from galley.algorithms.base import Job
from galley.data.stream import PromptStream
from galley.plan.placement import Placement
from galley.platform import Platform
from galley.recipe import Recipe
from galley.run.folder import RunFolder
from galley.run.inputs import open_inputs
from galley.trainer.adaptation import adapt
from galley.trainer.workers import start_workers


@contextmanager
def open_job(
    recipe: Recipe,
    trimmed_folder: Path,
    *,
    here: Platform | None = None,
    folder: RunFolder | None = None,
) -> Iterator[Job]:
    with open_inputs(recipe, trimmed_folder, folder) as i:
        recipe, source = i.recipe, i.source
        workers = start_workers(
            Placement.of(recipe),
            recipe.trainer,
            source,
            here=here,
            run_folder=folder.path if folder else None,
        )
        with closing(workers):
            stream = PromptStream(i.train, recipe.run.seed)
            adaptation = adapt(
                workers, source, recipe.trainer.dtype, recipe.rollout.engine == "vllm"
            )
            yield Job(
                recipe, source, i.tokenizer, stream, i.validation, i.scorer, workers, adaptation
            )

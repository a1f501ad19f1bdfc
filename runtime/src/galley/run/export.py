"""Turns a run's weights into a Hugging Face folder."""

from contextlib import closing
from pathlib import Path

import torch

from galley.algorithms.base import POLICY
from galley.errors import InputError
from galley.files import building
from galley.model.export import export_model
from galley.model.source import SourceModel
from galley.plan.placement import Placement
from galley.platform import detect_platform
from galley.platform.cpu import CpuPlatform
from galley.recipe import schema
from galley.run.checkpoints import load_checkpoint, saved_checkpoints
from galley.run.folder import RunFolder
from galley.run.job import open_source
from galley.trainer.backend import TrainerSpec
from galley.trainer.driver import Trainer
from galley.trainer.workers import start_workers


def export_dtype(computed_in: torch.dtype, steps: int) -> torch.dtype | None:
    """None keeps the source's. Rounding to bfloat16 would undo most of a float32 run's updates."""
    return torch.float32 if steps and computed_in == torch.float32 else None


def export_run(run: Path, out: Path, step: int | None, dtype_name: str) -> int:
    """Returns the step that it exported."""
    folder = RunFolder(run)
    if not folder.has_begun:
        raise InputError(f"{run} holds no Galley run.")
    recipe, finished = folder.read_recipe(), folder.record.exported_step
    places = saved_checkpoints(folder.checkpoints)
    if finished is not None and folder.model.is_dir():
        places.setdefault(finished, folder.model)
    step = max(places, default=None) if step is None else step
    if step is None or step not in places:
        saved = ", ".join(map(str, sorted(places))) or "none yet"
        raise InputError(f"{run} has no such checkpoint. Saved steps: {saved}.")

    platform = detect_platform()
    dtype = None if dtype_name == "auto" else platform.compute_dtype(dtype_name)
    with building(out) as partial:
        if (
            step == finished
            and folder.model.is_dir()
            and (dtype is None or places[step] == folder.model)
        ):
            model = SourceModel.open(str(folder.model))
            export_model(model, ((n, model.read(n)) for n in model.tensors), partial, dtype)
            return step
        # One rank on the host reads a checkpoint of any layout, and needs no device.
        settings = schema.Trainer(dtype="float32")
        source = open_source(folder.pins.apply(recipe), folder.base_model)
        one_rank = Placement(schema.Cluster(), schema.Rollout())
        with closing(start_workers(one_rank, settings, source, here=CpuPlatform())) as workers:
            spec = TrainerSpec(source, settings, None)
            policy = Trainer(workers, POLICY, spec)
            load_checkpoint(places[step], workers, {POLICY: policy})
            computed_in = platform.compute_dtype(recipe.trainer.dtype)
            policy.export(partial, dtype or export_dtype(computed_in, step))
    return step

"""Turns a run's weights into a Hugging Face folder."""

import logging
from contextlib import closing
from pathlib import Path

import torch

from galley.errors import InputError
from galley.files import building
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.plan.placement import Placement
from galley.platform import detect_platform
from galley.platform.cpu import CpuPlatform
from galley.recipe import schema
from galley.recipe.rollout import Rollout
from galley.run.checkpoints import load_checkpoint, saved_checkpoints
from galley.run.folder import RunFolder
from galley.run.inputs import open_source
from galley.run.resources import POLICY
from galley.run.trained import model_damage, with_trained_template
from galley.trainer.backend import TrainerSpec
from galley.trainer.trainer import Trainer
from galley.trainer.workers import start_workers
from galley.weights.export import export_model

logger = logging.getLogger(__name__)


def export_dtype(computed_in: torch.dtype, steps: int) -> torch.dtype | None:
    """Returns the dtype of an export, or None to keep the starting model's.

    Rounding to bfloat16 would undo most of a float32 run's updates.
    """
    return torch.float32 if steps and computed_in == torch.float32 else None


def export_run(run: Path, out: Path, step: int | None, dtype_name: str) -> int:
    """Writes the model of one step, by default the newest, to `out`. Returns that step."""
    folder = RunFolder(run)
    if not folder.has_begun:
        raise InputError(f"{run} holds no Galley run.")
    recipe, finished = folder.read_recipe(), folder.record.exported_step
    places = saved_checkpoints(folder.checkpoints)
    has_model = finished is not None and step in (None, finished) and folder.model.is_dir()
    if has_model and (damage := model_damage(folder)):
        if finished not in places:
            raise InputError(f"{damage}, and step {finished} has no checkpoint to export instead.")
        logger.warning("%s, so a checkpoint is exported.", damage)
        has_model = False
    elif finished is not None and folder.model.is_dir():
        places.setdefault(finished, folder.model)
    step = max(places, default=None) if step is None else step
    if step is None or step not in places:
        saved = ", ".join(map(str, sorted(places))) or "none yet"
        raise InputError(f"{run} has no such checkpoint. Saved steps: {saved}.")

    platform = detect_platform()
    dtype = None if dtype_name == "auto" else platform.compute_dtype(dtype_name)
    with building(out) as partial, with_trained_template(recipe, folder) as recipe:
        if has_model and step == finished and (dtype is None or places[step] == folder.model):
            source = SourceModel.open(str(folder.model.absolute()))
            export_model(source, ((n, source.read(n)) for n in source.tensors), partial, dtype)
        else:
            source = open_source(folder.pins.apply(recipe), folder.base_model)
            computed_in = platform.compute_dtype(recipe.trainer.dtype)
            _export_checkpoint(
                places[step], source, partial, dtype or export_dtype(computed_in, step)
            )
        tokenizer = ChatTokenizer.open(source, recipe.data, with_tools=recipe.agent.is_set)
        tokenizer.write_chat_settings(partial, step)
    return step


def _export_checkpoint(
    checkpoint: Path, source: SourceModel, out: Path, dtype: torch.dtype | None
) -> None:
    # One rank on the host reads a checkpoint of any layout, and needs no device.
    settings = schema.Trainer(dtype="float32")
    one_rank = Placement(schema.Cluster(), Rollout())
    with closing(start_workers(one_rank, settings, source, here=CpuPlatform())) as workers:
        policy = Trainer(workers, POLICY, TrainerSpec(source, settings, None))
        load_checkpoint(checkpoint, workers, {POLICY: policy})
        policy.export(out, dtype)

"""Opens the teacher of a distillation, and has it score the policy's tokens."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from galley.model.locate import COMPANION_FILES, model_folder, read_config, teacher_config
from galley.model.source import SourceModel
from galley.model.tokenizer import load_tokenizer
from galley.model.trim import trim_model
from galley.packing.batch import Sample
from galley.plan.checks import check_teacher
from galley.plan.vocabularies import require_same_tokens
from galley.recipe import Recipe
from galley.seeds import derive_seed
from galley.trainer.spec import TrainerSpec
from galley.trainer.trainer import Trainer

PADDING_LOG_PROB = -20.0
"""The teacher gives this to an id that pads the policy's head, and that its own head lacks."""


def open_teacher(
    recipe: Recipe, policy: SourceModel, trimmed_folder: Path, *, revealing: bool = False
) -> TrainerSpec:
    """Opens the model of `Recipe.for_teacher`, and returns the spec of its frozen trainer."""
    source = _open(recipe, policy, trimmed_folder, revealing)
    temperature, vocabulary = recipe.rollout.temperature, policy.text_config["vocab_size"]
    return TrainerSpec(source, recipe.trainer, None, temperature, vocabulary=vocabulary)


def _open(
    recipe: Recipe, policy: SourceModel, trimmed_folder: Path, revealing: bool
) -> SourceModel:
    """Opens the teacher's checkpoint. Its tokenizer is checked before any weights are fetched."""
    model = recipe.model
    if model.trim and trimmed_folder.exists():  # perhaps trimmed for another layout
        check_teacher(recipe.with_keys("model", trim=None), read_config(trimmed_folder))
    else:
        check_teacher(recipe, teacher_config(model))
    if model.trim is None:
        files = model_folder(model.path, COMPANION_FILES, revision=model.revision)
        _require_tokenizer_of(policy, files, model.path)
        return SourceModel.open(model.path, model.revision)
    if not trimmed_folder.exists():
        trim_model(
            model.path,
            model.trim,
            trimmed_folder,
            revision=model.revision,
            seed=derive_seed(recipe.run.seed, "teacher"),
            division=recipe.division,
            revealing=revealing,
            student=policy if model.trim.weights == "random" else None,
        )
    _require_tokenizer_of(policy, trimmed_folder, model.describe())
    return SourceModel.open(str(trimmed_folder))


def _require_tokenizer_of(policy: SourceModel, folder: Path, name: str) -> None:
    ours, theirs = (load_tokenizer(each).get_vocab() for each in (policy.folder, folder))
    require_same_tokens(ours, theirs, name)


def teacher_log_probs(teacher: Trainer, samples: Sequence[Sample]) -> list[Tensor]:
    """Returns the log-probabilities in the teacher's whole distribution, without top-k or top-p."""
    width = teacher.spec.source.text_config["vocab_size"]
    within_head = [
        replace(
            sample,
            prompt=sample.prompt if max(sample.prompt) < width else _within(sample.prompt, width),
            response=np.minimum(sample.response, width - 1),
        )
        for sample in samples
    ]
    rows = teacher.score(within_head, whole_vocabulary=True).outputs
    return [
        row.masked_fill(torch.from_numpy(s.response[s.loss_mask] >= width), PADDING_LOG_PROB)
        for s, row in zip(samples, rows, strict=True)
    ]


def _within(tokens: tuple[int, ...], width: int) -> tuple[int, ...]:
    return tuple(min(token, width - 1) for token in tokens)

"""Resolves a Hub id or a folder to files on disk."""

from collections.abc import Sequence
from pathlib import Path

from galley.errors import InputError
from galley.family.discovery import published_config
from galley.family.tensors import Config
from galley.files import read_json
from galley.hub import resolve_commit, snapshot
from galley.recipe.hub_names import is_hub_model
from galley.recipe.model import Model

COMPANION_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "LICENSE*")
"""Matches a model folder's files other than weights: configs, tokenizer, template, licence."""


def model_folder(
    model: str,
    patterns: Sequence[str] = (*COMPANION_FILES, "*.safetensors"),
    *,
    revision: str | None = None,
) -> Path:
    if is_hub_model(model):
        return snapshot(model, "model", resolve_commit(model, "model", revision), patterns)
    if not Path(model).exists():
        raise InputError(f"There is no model folder {model}.")
    if not Path(model).is_dir():
        raise InputError(f"The model {model} is a file. Name the folder that holds config.json.")
    if revision:
        raise InputError(f"The revision {revision} has no effect on the local folder {model}.")
    return Path(model)


def read_config(folder: Path) -> Config:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise InputError(
                f"{folder} holds an adapter, not a whole model. A run's model/ has its adapter "
                "merged in. To train an adapter further, name it as lora.path."
            )
        if (folder / "model" / "config.json").exists():
            raise InputError(f"{folder} has no config.json. Did you mean {folder / 'model'}?")
    try:
        config: Config = read_json(folder / "config.json")
    except OSError as error:
        raise InputError(f"{folder} has no readable config.json: {error}") from None
    return config


def model_config(model: str, revision: str | None = None) -> Config:
    """Returns a model's config, and downloads no weights.

    A family holds the configs of its published models, so these need a network only at a revision.
    """
    published = None if revision or Path(model).is_dir() else published_config(model)
    return published or read_config(model_folder(model, ["config.json"], revision=revision))


def teacher_config(teacher: Model) -> Config:
    try:
        return model_config(teacher.path, teacher.revision)
    except InputError as error:
        raise InputError(f"algorithm.teacher: {error}") from None

"""From a Hub id or a folder to files on disk."""

from collections.abc import Sequence
from pathlib import Path

from galley.errors import InputError
from galley.family.discovery import published_config
from galley.family.tensors import Config
from galley.files import read_json

COMPANION_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "LICENSE*")
"""What a model folder holds besides weights: configs, tokenizer, chat template, licence."""


def model_folder(model: str, patterns: Sequence[str] = (*COMPANION_FILES, "*.safetensors")) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists():
        raise InputError(f"The model {model} is a file. Name the folder that holds config.json.")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise InputError(f"There is no model folder {model}.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns), ignore_patterns="*/*"))
    except Exception as error:  # the client's errors share no base class
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"The model '{model}' is not a folder here, and the Hugging Face Hub did "
            "not supply it: "
            f"{reason}\nCheck the name, the network and HF_TOKEN, or name a local folder."
        ) from None


def read_config(folder: Path) -> Config:
    try:
        config: Config = read_json(folder / "config.json")
    except OSError as error:
        raise InputError(f"{folder} has no readable config.json: {error}") from None
    return config


def model_config(model: str) -> Config:
    """A model's config without its weights; for a family's published models, without a network."""
    published = None if Path(model).is_dir() else published_config(model)
    return published or read_config(model_folder(model, ["config.json"]))

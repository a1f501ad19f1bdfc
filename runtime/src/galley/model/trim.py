"""Writes a small model of a given architecture, one tensor at a time."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import torch

from galley.family import TensorSpec
from galley.family.discovery import family_serving
from galley.family.shrink import shrink
from galley.family.tensors import text_config
from galley.files import building, write_json
from galley.model.chatml import write_chatml_tokenizer
from galley.model.export import copy_companions, with_dtype, write_shards
from galley.model.locate import model_config
from galley.model.source import SourceModel
from galley.recipe.schema import Trim
from galley.seeds import derive_seed


def trim_model(model: str, trim: Trim, out: Path, seed: int) -> None:
    source = SourceModel.open(model) if trim.weights == "cut" else None
    full = source.config if source else model_config(model)
    family = family_serving(full, model)
    config = shrink(family, text_config(full), layers=trim.layers, params=trim.params)

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name, spec in family.tensors(config).items():
            if source:
                yield name, _cut(source.read(name), source.tensors[name], spec)
            else:
                yield name, _random(spec, derive_seed(seed, "weights", name))

    with building(out) as folder:
        write_shards(tensors(), folder)
        if source and config["vocab_size"] == source.text_config["vocab_size"]:
            copy_companions(source.folder, folder)
        else:
            end = write_chatml_tokenizer(folder)
            config |= {"bos_token_id": None, "pad_token_id": None, "eos_token_id": end}
        write_json(folder / "config.json", config if source else with_dtype(config, torch.bfloat16))


def _random(spec: TensorSpec, seed: int) -> torch.Tensor:
    tensor = torch.empty(spec.shape, dtype=torch.bfloat16)
    if spec.fill is not None:
        return tensor.fill_(spec.fill)
    return tensor.normal_(std=0.02, generator=torch.Generator().manual_seed(seed))


def _cut(tensor: torch.Tensor, full: TensorSpec, small: TensorSpec) -> torch.Tensor:
    """The leading part of each block of each axis."""
    for axis, (blocks, kept) in enumerate(zip(full.blocks, small.blocks, strict=True)):
        starts = accumulate(blocks[:-1], initial=0)
        parts = [tensor.narrow(axis, *part) for part in zip(starts, kept, strict=True)]
        tensor = torch.cat(parts, axis)
    return tensor

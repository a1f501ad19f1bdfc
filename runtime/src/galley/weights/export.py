"""Writes a stream of tensors as an ordinary Hugging Face folder."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from galley.family import Config
from galley.family.tensors import EMBEDDING, HEAD
from galley.family.weight_map import Piece
from galley.files import write_json
from galley.model.locate import COMPANION_FILES
from galley.model.source import FLOAT_DTYPES, INDEX_FILE, SINGLE_FILE, SourceModel
from galley.plan.adapter import Adapter
from galley.weights.adapter_files import merged, peft_config, peft_tensors, write_peft_folder

NamedTensors = Iterable[tuple[str, torch.Tensor]]

SHARD_BYTES = 2 * 2**30


def export_trained(
    source: SourceModel,
    adapter: Adapter | None,
    trained: NamedTensors,
    folder: Path,
    dtype: torch.dtype | None,
) -> None:
    """Writes a trained model. An adapter is merged into the weights in the source's own files."""
    if adapter is None:
        return export_model(source, trained, folder, dtype)
    factors = {name: tensor.to("cpu", copy=True) for name, tensor in trained}
    weights = (
        (
            name,
            merged(adapter.weights[name], tensor, factors) if name in adapter.weights else tensor,
        )
        for name, tensor in source.read_all()
    )
    export_model(source, weights, folder, dtype)


def export_adapter(
    source: SourceModel,
    adapter: Adapter,
    factors: Mapping[str, torch.Tensor],
    folder: Path,
    base_model: Mapping[str, str | None],
) -> None:
    """Writes a PEFT folder. `base_model` has the keys of its config that name the model."""
    tensors = dict(peft_tensors(source, adapter, factors))
    write_peft_folder(folder, {**base_model, **peft_config(source, adapter)}, tensors)


def export_model(
    source: SourceModel, weights: NamedTensors, folder: Path, dtype: torch.dtype | None
) -> None:
    """Writes the starting model with these weights. With no `dtype`, each keeps its stored one."""
    write_shards(_as_stored(source, weights, dtype), folder)
    copy_companions(source.folder, folder)
    if dtype is not None:
        write_json(folder / "config.json", with_dtype(source.config, dtype))


def _as_stored(
    source: SourceModel, weights: NamedTensors, dtype: torch.dtype | None
) -> Iterator[tuple[str, torch.Tensor]]:
    untrained = dict.fromkeys(source.stored)
    for name, tensor in weights:
        pieces = source.pieces(name)
        if name == EMBEDDING and HEAD not in source.tensors and HEAD in source.stored:
            pieces.append(Piece(HEAD, pieces[0].shape))  # the source stores its tied head too
        for stored_name, part in split_into(pieces, tensor):
            del untrained[stored_name]
            stored_dtype = FLOAT_DTYPES[source.stored[stored_name].dtype]
            yield stored_name, part.to("cpu", dtype or stored_dtype, copy=True)
    for stored_name in untrained:
        yield stored_name, source.read_stored(stored_name)


def split_into(pieces: list[Piece], tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    for piece in pieces:
        yield piece.stored_name, tensor if piece.index is None else tensor[piece.index]


def write_shards(tensors: NamedTensors, folder: Path) -> None:
    """Writes safetensors shards and their index, holding one shard in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / f"shard-{len(shards)}", metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            pending_bytes = 0
        pending[name] = tensor.contiguous()
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()
    if len(shards) == 1:
        (folder / "shard-0").rename(folder / SINGLE_FILE)
        return
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"shard-{number}").rename(folder / file)
        files |= dict.fromkeys(names, file)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": files})


def copy_companions(source: Path, target: Path) -> None:
    for file in (file for pattern in COMPANION_FILES for file in source.glob(pattern)):
        if not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)


def with_dtype(config: Config, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the config with `dtype`, which transformers will load the model in."""
    name = str(dtype).removeprefix("torch.")
    updated = {key: value for key, value in config.items() if key != "torch_dtype"}
    updated["dtype"] = name
    if "text_config" in config:
        updated["text_config"] = with_dtype(config["text_config"], dtype)
    return updated

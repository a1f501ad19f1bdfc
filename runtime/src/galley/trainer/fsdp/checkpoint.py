"""One safetensors file for each rank, which any number of ranks can read back."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from galley.trainer.fsdp.sharding import own_rows


def _file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.safetensors"


def save_shards(
    folder: Path, shards: dict[str, Tensor], rank: int, ranks: int, updates: int
) -> None:
    save_file(shards, _file(folder, rank), {"updates": str(updates), "ranks": str(ranks)})


def load_shards(
    folder: Path, shards: Mapping[str, Tensor], rows: Mapping[str, int], rank: int, ranks: int
) -> int:
    """Fills `shards`, whose keys are `kind/name`. Returns the optimizer's count of updates."""
    with safe_open(_file(folder, 0), "pt") as file:
        metadata = file.metadata()
    writers = int(metadata.get("ranks", 1))
    for key, shard in shards.items():
        total = rows[key.partition("/")[2]]
        wanted = own_rows(total, rank, ranks)
        for writer in range(writers):
            held = own_rows(total, writer, writers)
            start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
            if start < stop:
                with safe_open(_file(folder, writer), "pt") as file:
                    part = file.get_slice(key)[start - held.start : stop - held.start]
                    shard[start - wanted.start : stop - wanted.start] = part
    return int(metadata["updates"])

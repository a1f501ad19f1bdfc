"""Reads a split of a Hub dataset at one commit, and downloads no other split."""

import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path

import datasets

from galley.data.fields import ArrowRow
from galley.data.rows import Rows, TableRows
from galley.errors import InputError, suggest
from galley.hub import explaining_hub_errors, resolve_commit
from galley.recipe.hub_names import HubDataset

EVERY_SPLIT = "all"


def hub_rows(dataset: HubDataset, revision: str | None, *, validation: bool) -> Rows:
    commit = resolve_commit(dataset.name, "dataset", revision)
    split = dataset.split or (None if validation else "train")
    with explaining_hub_errors(dataset.name, "dataset", revision):
        builder = _open_builder(dataset, commit, _split_names(split) if split else [])
        # A builder from the offline cache knows no files, only the splits that were prepared.
        available = [str(name) for name in builder.config.data_files or builder.info.splits]
        split = split or ("validation" if "validation" in available else "test")
        names = _split_names(split)
        if unknown := [name for name in names if name not in (*available, EVERY_SPLIT)]:
            raise InputError(
                f"The dataset '{dataset.name}' has no split '{unknown[0]}'. "
                f"{suggest(unknown[0], available)}"
            )
        if builder.config.data_files and EVERY_SPLIT not in names:
            _keep_splits(builder, names)
        builder.download_and_prepare()
        return TableRows(f"{dataset.name}@{split}", builder.as_dataset(split=split), ArrowRow)


def _split_names(split: str) -> list[str]:
    """Names the splits in an expression such as `train[:100]+test`."""
    return sorted({re.split(r"[\[(]", part)[0].strip() for part in split.split("+")})


def _open_builder(dataset: HubDataset, commit: str, splits: list[str]) -> datasets.DatasetBuilder:
    """Opens the dataset with a cache folder for this commit and these splits alone.

    Offline, `datasets` ignores the revision and takes the newest version in its cache. In the
    common cache, other programs would also take our few splits for the whole dataset.
    """
    name, config, _ = dataset
    key = hashlib.sha256(json.dumps([name, config, commit, splits]).encode()).hexdigest()[:16]
    cache = Path(datasets.config.HF_DATASETS_CACHE, "galley", key)
    try:
        return datasets.load_dataset_builder(name, config, revision=commit, cache_dir=str(cache))
    except ConnectionError:  # offline, where a plain load_dataset may have filled the common cache
        builder = datasets.load_dataset_builder(name, config, revision=commit)
        if builder.hash != commit or not Path(builder.cache_dir).exists():
            raise
        return builder


def _keep_splits(builder: datasets.DatasetBuilder, names: Collection[str]) -> None:
    """Removes the other splits from the builder, which would download and prepare them all.

    Passing `data_files` instead would lose the card's column types and its check of the row count.
    """
    for by_split in (builder.config.data_files, builder.info.splits or {}):
        for name in [name for name in by_split if str(name) not in names]:
            del by_split[name]
    builder.info.size_in_bytes = None  # the free disk space would be held to the whole dataset's

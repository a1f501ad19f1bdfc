"""Tells a name on the Hugging Face Hub from a local path or a built-in task, without a network."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

HUB_DATASET = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|gz|xlsx?)$", re.IGNORECASE)


class HubDataset(NamedTuple):
    name: str
    config: str | None
    split: str | None


def is_hub_model(model: str) -> bool:
    is_path = model.startswith(("/", ".", "~")) or model.count("/") > 1
    return not is_path and not Path(model).exists()


def parse_hub_dataset(source: str) -> HubDataset | None:
    """Reads `owner/name[:config][@split]`, and returns None for a file or a built-in task."""
    match = HUB_DATASET.fullmatch(source)
    return HubDataset(**match.groupdict()) if match and not FILE_ENDING.search(source) else None


def hub_dataset_names(sources: Iterable[object]) -> list[str]:
    """Returns the `owner/name` of each Hub dataset among the sources, once and in order."""
    parsed = (parse_hub_dataset(source) for source in sources if isinstance(source, str))
    return list(dict.fromkeys(dataset.name for dataset in parsed if dataset))

"""Tells a name on the Hugging Face Hub from a local path or a built-in task, without a network."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

HOLDOUT = "holdout"
TASK_NAMES = ("addition", "first_digit", "multiplication", "seeds")
# A recipe names the objects that a program passes as `python:data`, `python:my_reward` and so on.
PYTHON_PREFIX = "python:"
PYTHON_TABLES = ("python:data", "python:validation")
BUILT_IN_NAMES = (*TASK_NAMES, *PYTHON_TABLES, HOLDOUT)

HUB_DATASET = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
FILE_ENDING = re.compile(
    r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|txt|gz|bz2|xz|zstd?|zip|xlsx?)$", re.IGNORECASE
)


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
    names = (name for item in sources for name in (item if isinstance(item, list) else [item]))
    parsed = (parse_hub_dataset(name) for name in names if isinstance(name, str))
    return list(dict.fromkeys(dataset.name for dataset in parsed if dataset))


def is_glob(source: str) -> bool:
    """Returns True for a pattern of paths. The brackets of a Hub split's slice make none."""
    return bool(set(source) & set("*?[")) and not parse_hub_dataset(source)


def glob_matches(pattern: str) -> list[Path]:
    """Returns what a glob matches, in no order. Leading folders that exist count as written."""
    path = Path(pattern).expanduser()
    root = next(folder for folder in path.parents if folder.is_dir())
    # Path.glob would match hidden files, and would not enter a linked folder.
    found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in dict.fromkeys(found)]

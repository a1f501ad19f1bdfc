"""Opens what `data.train` or `data.validation` names."""

import re
from pathlib import Path

from galley.data.rows import JsonLines, Rows, TableRows
from galley.data.tasks import TASKS, task_rows
from galley.errors import InputError, suggest

READERS = {".jsonl": JsonLines, ".ndjson": JsonLines}
HUB_DATASET = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|gz|xlsx?)$", re.IGNORECASE)


def open_rows(source: str, *, validation: bool) -> Rows:
    rows = _open(source, validation)
    if not len(rows):
        raise InputError(f"{source} holds no rows.")
    return rows


def _open(source: str, validation: bool) -> Rows:
    if source in TASKS:
        return task_rows(source, held_out=validation)
    path = Path(source)
    if path.is_file():
        if path.suffix.lower() not in READERS:
            raise InputError(f"{path}: Galley reads files that end in {', '.join(READERS)}.")
        try:
            return READERS[path.suffix.lower()](path)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file in it.")
    if (hub := HUB_DATASET.fullmatch(source)) and not FILE_ENDING.search(source):
        return _hub_rows(hub["name"], hub["config"], hub["split"], validation)
    if source.isidentifier():
        raise InputError(f"There is no built-in task '{source}'. {suggest(source, TASKS)}")
    raise InputError(f"There is no data file {path.resolve()}.")


def _hub_rows(name: str, config: str | None, split: str | None, validation: bool) -> Rows:
    import datasets

    try:
        if split is None and validation:
            splits = datasets.get_dataset_split_names(name, config)
            split = "validation" if "validation" in splits else "test"
        table = datasets.load_dataset(name, config, split=split or "train")
    except Exception as error:  # the library's errors share no base class
        raise InputError(
            f"The Hugging Face Hub did not supply the dataset '{name}': {error}\n"
            "Write owner/name[:config][@split], check the network and HF_TOKEN, or name a file."
        ) from None
    return TableRows(f"{name}@{split or 'train'}", table)

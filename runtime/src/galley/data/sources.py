"""Opens what `data.train` or `data.validation` names."""

import re
from collections.abc import Collection
from pathlib import Path

from galley.data.delimited import DelimitedRows
from galley.data.rows import JsonLines, Rows, TableRows, json_rows
from galley.data.tasks import TASKS, task_rows
from galley.errors import InputError, suggest

HUB_DATASET = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|gz|xlsx?)$", re.IGNORECASE)


def open_rows(source: str, *, validation: bool, known_fields: Collection[str] = ()) -> Rows:
    """`known_fields` tell a table's header from the titles above it."""
    rows = _open(source, validation, known_fields)
    if not len(rows):
        raise InputError(f"{source} holds no rows.")
    return rows


def _open(source: str, validation: bool, known_fields: Collection[str]) -> Rows:
    if source in TASKS:
        return task_rows(source, held_out=validation)
    path = Path(source)
    if path.is_file():
        try:
            return _file_rows(path, known_fields)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file in it.")
    if (hub := HUB_DATASET.fullmatch(source)) and not FILE_ENDING.search(source):
        return _hub_rows(hub["name"], hub["config"], hub["split"], validation)
    if source.isidentifier():
        raise InputError(f"There is no built-in task '{source}'. {suggest(source, TASKS)}")
    raise InputError(f"There is no data file {path.resolve()}.")


def _file_rows(path: Path, known_fields: Collection[str]) -> Rows:
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return JsonLines(path)
        case ".json":
            return json_rows(path)
        case ".csv" | ".tsv":
            return DelimitedRows(path, known_fields)
        case ".parquet":
            from galley.data.parquet import ParquetRows

            return ParquetRows(path)
    raise InputError(f"{path}: Galley reads .jsonl, .json, .csv, .tsv and .parquet files.")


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

"""Opens what `data.train` or `data.validation` names."""

from collections.abc import Collection, Mapping
from pathlib import Path

from galley.data.delimited import DelimitedRows
from galley.data.rows import JsonLines, Rows, json_rows
from galley.data.tasks import TASKS, task_rows
from galley.errors import InputError, suggest
from galley.recipe.hub_names import parse_hub_dataset


def open_rows(
    source: str,
    *,
    validation: bool,
    known_fields: Collection[str] = (),
    revisions: Mapping[str, str | None] | None = None,
) -> Rows:
    """Opens a built-in task, a file or a Hub dataset.

    `known_fields` tell a table's header from the titles above it. `revisions` are by dataset name.
    """
    rows = _open(source, validation, known_fields, revisions or {})
    if not len(rows):
        raise InputError(f"{source} holds no rows.")
    return rows


def _open(
    source: str,
    validation: bool,
    known_fields: Collection[str],
    revisions: Mapping[str, str | None],
) -> Rows:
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
    if dataset := parse_hub_dataset(source):
        from galley.data.hub import hub_rows

        return hub_rows(dataset, revisions.get(dataset.name), validation=validation)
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

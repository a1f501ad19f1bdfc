"""Opens what `data.train` or `data.validation` names."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from galley.data import layouts
from galley.data.delimited import DelimitedRows
from galley.data.rows import JoinedRows, Rows, field_key
from galley.data.shards import (
    FORMATS,
    files_of,
    format_of,
    partition_of,
    shards_of_folder,
    shards_of_glob,
)
from galley.data.storage import DECOMPRESSORS, Content, Scratch
from galley.data.tasks import TASKS, task_rows
from galley.data.text import JsonLines, json_rows
from galley.errors import InputError, suggest
from galley.recipe.columns import Columns
from galley.recipe.hub_names import is_glob, parse_hub_dataset

logger = logging.getLogger(__name__)


def open_rows(
    source: str | Sequence[str],
    *,
    validation: bool,
    known_fields: Collection[str] = (),
    revisions: Mapping[str, str | None] | None = None,
    tables: Mapping[str, Rows] | None = None,
) -> JoinedRows:
    """Opens a built-in task, a file, a folder, a glob or a Hub dataset, or a list as one table.

    `known_fields` tell a table's header from the titles above it. `revisions` are by dataset name.
    `tables` holds the rows that a program passed, by their name in the recipe.
    """
    names = [source] if isinstance(source, str) else source
    known_fields = known_fields or layouts.known_fields(Columns())
    shards: list[Rows] = []
    files: list[Path] = []
    scratch = Scratch()
    for name in names:
        try:
            if tables and name in tables:
                shards.append(tables[name])
            elif name in TASKS:
                shards.append(task_rows(name, held_out=validation))
            elif not Path(name).exists() and (dataset := parse_hub_dataset(name)):
                from galley.data.hub import hub_rows

                revision = (revisions or {}).get(dataset.name)
                shards.append(hub_rows(dataset, revision, validation=validation))
            else:
                for path in _local_shards(name, validation):
                    shards.append(_open_shard(path, name, known_fields, scratch))
                    files += files_of(path)
        except OSError as error:
            raise InputError(
                f"{error.filename or name} cannot be read: {error.strerror or error}."
            ) from None
    rows = JoinedRows(shards, files)
    if not len(rows):
        raise InputError(f"{', '.join(names)} holds no rows.")
    _compare_columns(shards, known_fields)
    return rows


def _local_shards(name: str, validation: bool) -> list[Path]:
    path = Path(name)
    if path.is_dir():
        return shards_of_folder(path, validation=validation)
    if path.is_file():
        return [path]
    if is_glob(name):
        return shards_of_glob(name, validation=validation)
    if name.isidentifier():
        raise InputError(f"There is no built-in task '{name}'. {suggest(name, TASKS)}")
    raise InputError(f"There is no data file {path.resolve()}.")


def _open_shard(path: Path, source: str, known_fields: Collection[str], scratch: Scratch) -> Rows:
    match "arrow" if path.is_dir() else format_of(path):
        case "json" if ".json" in (suffix.lower() for suffix in path.suffixes[-2:]):
            return json_rows(Content(path, scratch), known_fields)
        case "json":
            return JsonLines(Content(path, scratch))
        case "csv" | "tsv" as kind:
            return DelimitedRows(Content(path, scratch), known_fields, is_tsv=kind == "tsv")
        case "parquet" | "arrow":
            from galley.data.arrow import ArrowRows

            return ArrowRows(path, files_of(path), scratch, partition_of(path, source))
    raise InputError(
        f"{path}: Galley reads {', '.join(FORMATS)} files, and text that is compressed as "
        f"{', '.join(DECOMPRESSORS)}, as in rows.jsonl.gz."
    )


def _compare_columns(shards: Sequence[Rows], known_fields: Collection[str]) -> None:
    """Reports shards whose first rows differ in the fields that Galley reads."""
    roots = {field.partition(".")[0] for field in known_fields} | set(known_fields)
    places: dict[frozenset[str], str] = {}
    for shard in shards if len(shards) > 1 else ():
        with suppress(InputError, IndexError):  # a bad row is named when it is read
            places.setdefault(frozenset(roots & set(map(field_key, shard[0]))), shard.where(0))
    if len(places) < 2:
        return
    described = "; ".join(
        f"{where} has {', '.join(sorted(fields)) or 'no field that Galley reads'}"
        for fields, where in places.items()
    )
    if frozenset() in places:
        raise InputError(
            f"These files are not of one table: {described}. Give every file a header, leave one "
            "out, or mix them as {source, columns} entries."
        )
    logger.warning("The files differ in their columns, and each is read by its own: %s.", described)

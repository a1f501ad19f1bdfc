"""Fingerprints of what a run reads, so that it does not resume on other data or another model."""

import hashlib
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from galley.data.prompts import PromptSet
from galley.data.tasks import TASKS
from galley.errors import InputError
from galley.files import read_json, write_text
from galley.model.source import SourceModel
from galley.recipe import Recipe
from galley.run.revisions import Pins

logger = logging.getLogger(__name__)

EVERY_ROW_UP_TO, SAMPLED_ROWS, SAMPLED_TENSORS = 10_000, 1000, 16
MODEL_FILES = ("config.json", "generation_config.json", "tokenizer*", "chat_template*")


def hold_inputs(
    file: Path,
    resumes: bool,
    recipe: Recipe,
    source: SourceModel,
    parts: Sequence[PromptSet],
    pins: Pins,
) -> None:
    """Refuses inputs that differ from those in `file`, if the run resumes; then records them."""
    tables = {part.source.source: part for part in parts if part.source.source not in TASKS}
    code = [Path(term.function.rpartition(":")[0]) for term in recipe.reward.terms]
    now: dict[str, Any] = {
        "model": _of_model(source),
        "model_files": {p.name: _of_file(p) for g in MODEL_FILES for p in source.folder.glob(g)},
        "data": {name: _of_table(part) for name, part in tables.items()},
        "rewards": {path.name: _of_file(path) for path in code if path.is_file()},
        "hub": pins.as_json(),
    }
    if resumes and file.exists():
        before = read_json(file)
        # recipe.yaml keeps its old spelling of a revision until this start has succeeded.
        now["hub"] += [pin for pin in before.get("hub", ()) if pin not in now["hub"]]
        changes = [
            f"{name}: {change}"
            for name, part in tables.items()
            if name in before["data"]
            for change in _table_changes(before["data"][name], now["data"][name], part)
        ]
        if before["model"] != now["model"]:
            changes.append(f"{source.folder}: it holds other weights")
        old, new = before["model_files"], now["model_files"]
        changed = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
        changes += [f"{source.folder / name}: it is not the same" for name in changed]
        if changes:
            lines = "".join(f"\n  {change}." for change in changes)
            if pins.pins and "hub" not in before:
                lines += (
                    "\nThe run recorded no Hub commits. If a branch has moved since it started, "
                    "set model.revision or data.revision to the commit of that time, and run.dir "
                    "to this folder."
                )
            raise InputError(
                f"The inputs of the run in {file.parent} have changed:{lines}\n"
                "Restore them, choose another run.dir, or pass --fresh to set that run aside."
            )
        for name in (
            name for name, old in before["rewards"].items() if now["rewards"].get(name) != old
        ):
            logger.warning("The reward's file %s has changed since the run last went on.", name)
    write_text(file, json.dumps(now) + "\n")


def _table_changes(before: dict[str, Any], now: dict[str, Any], part: PromptSet) -> Iterator[str]:
    if before["count"] != now["count"]:
        yield f"it had {before['count']} rows, and has {now['count']}"
        return
    pairs = zip(_sampled(now["count"]), before["rows"], now["rows"], strict=True)
    if different := [index for index, old, new in pairs if old != new]:
        first = part.rows.where(different[0])
        yield f"{len(different)} of {len(now['rows'])} rows compared differ, first {first}"
    elif before["bytes"] != now["bytes"]:
        yield "its bytes differ"


def _of_table(part: PromptSet) -> dict[str, Any]:
    """Where every row is compared, new line ends or spacing do not count as a change."""
    count, path = len(part.rows), Path(part.source.source)
    is_sampled_file = count > EVERY_ROW_UP_TO and path.is_file()
    rows = [_of_row(part, index) for index in _sampled(count)]
    return {"count": count, "rows": rows, "bytes": _of_file(path) if is_sampled_file else None}


def _of_row(part: PromptSet, index: int) -> int | None:
    try:
        return zlib.crc32(json.dumps(dict(part.rows[index]), sort_keys=True, default=str).encode())
    except InputError:  # reported if the run ever draws it
        return None


def _sampled(count: int) -> list[int]:
    size = count if count <= EVERY_ROW_UP_TO else SAMPLED_ROWS
    return [n * (count - 1) // max(size - 1, 1) for n in range(size)]


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _of_model(source: SourceModel) -> str:
    """Any training changes nearly every tensor, so the first row of a few tells."""
    names, digest = sorted(source.tensors), hashlib.sha256()
    for name in names[:: -(-len(names) // SAMPLED_TENSORS)]:
        digest.update(source.read(name, slice(1)).float().numpy().tobytes())
    return digest.hexdigest()

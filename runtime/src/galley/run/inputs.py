"""Fingerprints of what a run reads, so that it does not resume on other data or another model."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from galley.data.fingerprint import fingerprint_table, table_changes
from galley.data.prompts import PromptSet
from galley.data.tasks import TASKS
from galley.errors import InputError
from galley.files import file_digest, read_json, write_text
from galley.model.source import SourceModel
from galley.recipe import Recipe
from galley.run.revisions import Pins

logger = logging.getLogger(__name__)

SAMPLED_TENSORS = 16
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
        "model_files": {p.name: file_digest(p) for g in MODEL_FILES for p in source.folder.glob(g)},
        "data": {name: fingerprint_table(part) for name, part in tables.items()},
        "rewards": {path.name: file_digest(path) for path in code if path.is_file()},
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
            for change in table_changes(before["data"][name], now["data"][name], part)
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


def _of_model(source: SourceModel) -> str:
    """Any training changes nearly every tensor, so the first row of a few tells."""
    names, digest = sorted(source.tensors), hashlib.sha256()
    for name in names[:: -(-len(names) // SAMPLED_TENSORS)]:
        digest.update(source.read(name, slice(1)).float().numpy().tobytes())
    return digest.hexdigest()

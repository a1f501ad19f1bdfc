"""Fingerprints of what a run reads, so that it does not resume on other data or another model."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from galley.data.fingerprint import fingerprint_table, table_changes
from galley.data.prompts import PromptSet
from galley.errors import InputError
from galley.files import file_digest, read_json, write_text
from galley.model.source import SourceModel
from galley.recipe import Recipe
from galley.recipe.hub_names import PYTHON_PREFIX
from galley.recipe.paths import absolute_paths
from galley.run.folder import read_template
from galley.run.revisions import Pins

logger = logging.getLogger(__name__)

SAMPLED_TENSORS = 16
MODEL_FILES = ("config.json", "generation_config.json", "tokenizer*", "chat_template*")


def check_and_record_inputs(
    file: Path,
    resumes: bool,
    recipe: Recipe,
    models: tuple[SourceModel, SourceModel | None],
    parts: Sequence[PromptSet],
    pins: Pins,
    rewards: Mapping[str, str],
) -> None:
    """Refuses inputs that differ from those in `file`, if the run resumes; then records them.

    `models` are the policy and any teacher.
    """
    source, teacher = models
    tables, template = _tables(parts), recipe.data.chat_template
    now: dict[str, Any] = {
        "model": _fingerprint_weights(source),
        "model_files": {p.name: file_digest(p) for g in MODEL_FILES for p in source.folder.glob(g)},
        **{
            key: {name: fingerprint_table(part) for name, part in named.items()}
            for key, named in tables.items()
        },
        "chat_template": read_template(template) if template else None,
        "rewards": rewards,
        "teacher": teacher and _fingerprint_weights(teacher),
        "hub": pins.as_json(),
    }
    if resumes and file.exists():
        before = read_json(file)
        # recipe.yaml keeps its old spelling of a revision until this start has succeeded.
        now["hub"] += [pin for pin in before.get("hub", ()) if pin not in now["hub"]]
        changes = [
            f"{name}: {change}"
            for key, named in tables.items()
            for old_name, name in _paired(before.get(key, {}), named)
            for change in table_changes(before[key][old_name], now[key][name], named[name])
        ]
        if before.get("chat_template") != now["chat_template"]:
            changes.append(f"{template}: it is not the same")
        folders = {"model": source.folder, "teacher": teacher and teacher.folder}
        changes += [
            f"{folder}: it holds other weights"
            for key, folder in folders.items()
            if before.get(key) != now[key]
        ]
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
            owner = "agent's or reward's" if recipe.agent.is_set else "reward's"
            kind = "reward" if name.startswith(PYTHON_PREFIX) else f"{owner} file"
            logger.warning("The %s %s has changed since the run last went on.", kind, name)
    write_text(file, json.dumps(now) + "\n")


def refuse_other_base(file: Path, source: SourceModel) -> None:
    """Raises InputError unless these are the weights on which the run trained its adapter."""
    if read_json(file)["model"] != _fingerprint_weights(source):
        raise InputError(
            f"{source.folder} holds other weights than those on which the run in {file.parent} "
            "trained its adapter. Restore them."
        )


def _tables(parts: Sequence[PromptSet]) -> dict[str, dict[str, PromptSet]]:
    """Returns the tables by name, under their keys in inputs.json.

    Training and validation may read two splits of one source, so a name can stand for two tables.
    """
    read = [part for part in parts if not part.source.is_task]
    last = {part.source.name: part for part in read}
    others = {p.source.name: p for p in read if p.rows is not last[p.source.name].rows}
    return {"data": last, "other_splits": others}


def _paired(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Pairs each table's recorded name with its present one. Those that moved keep their order."""
    yield from ((name, name) for name in now if name in before)
    gone, new = (name for name in before if name not in now), (n for n in now if n not in before)
    yield from zip(gone, new, strict=False)


def fingerprint_code(
    recipe: Recipe, modules: Sequence[Path], sources: Mapping[str, str]
) -> dict[str, str]:
    """Returns the digests of the rewards' and the agent's files, by their path from a named one.

    `sources` holds the code of the functions that a program passed, by their name in the recipe.
    """
    terms = (term for reward in recipe.rewards for term in reward.terms)
    rewards = [term.function for term in terms if not term.is_from_python]
    named = (Path(name.rpartition(":")[0]) for name in rewards + recipe.agent.references)
    scripts = map(Path, absolute_paths({"agent": {"mcp_servers": recipe.agent.mcp_servers}}))
    files = [path.resolve() for path in (*named, *scripts) if path.is_file()]
    digests = {path.name: file_digest(path) for path in files}
    for path in modules if files else ():
        name = min((os.path.relpath(path, file.parent) for file in files), key=len)
        # Two rewards in different folders may each have a utils.py.
        while digests.setdefault(name, digest := file_digest(path)) != digest:
            name += "'"
    return digests | {n: hashlib.sha256(code.encode()).hexdigest() for n, code in sources.items()}


def _fingerprint_weights(source: SourceModel) -> str:
    """Hashes the first row of a few tensors, since any training changes nearly all of them."""
    names, digest = sorted(source.tensors), hashlib.sha256()
    for name in names[:: -(-len(names) // SAMPLED_TENSORS)]:
        digest.update(source.read(name, slice(1)).float().numpy().tobytes())
    return digest.hexdigest()

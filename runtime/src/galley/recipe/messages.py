"""Turns validation errors into messages that name the file, the key and the fix."""

import difflib
import re
from collections.abc import Sequence

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from galley.errors import suggest
from galley.recipe.algorithms import ALGORITHMS
from galley.recipe.keys import walk_keys
from galley.recipe.overlays import Overlay

SET_NAME = r"(?<=^data\.validation)\.[^.]+"


def explain(error: ValidationError, overlays: Sequence[Overlay], recipe_origin: str) -> str:
    lines = []
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"] if not str(part).startswith("[")]
        algorithm = parts.pop(1) if parts[:1] == ["algorithm"] and parts[1:] else None
        key = ".".join(parts) + ".name" * (problem["type"] == "union_tag_invalid")
        setters = (overlay.origin for overlay in reversed(overlays) if overlay.sets(key))
        # A conflict between sections has no key, and either side of it may be an override.
        last = (overlay.origin for overlay in overlays[-1:] if overlay.tree)
        everyone = " with ".join(dict.fromkeys([recipe_origin, *last]))
        where = f"{next(setters, recipe_origin)}: {key}" if key else everyone
        lines.append(f"{where}: {_describe(problem, key, algorithm)}")
    return "\n".join(lines)


def _describe(problem: ErrorDetails, key: str, algorithm: str | None) -> str:
    value = problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            name = key.removeprefix("algorithm.")
            if owners := [
                a for a, keys in ALGORITHMS.items() if algorithm and name in keys.model_fields
            ]:
                return f"this is a key of {' and '.join(owners)}, not of {algorithm}."
            return f"unknown key. {_suggest_key(key)}"
        case "missing" if key in ("data", "data.train"):
            return "this key is required. For rows from Python, set data.train to python:data."
        case "missing":
            return "this key is required."
        case "literal_error":
            choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
            return f"{value!r} is not a choice. {suggest(str(value), choices)}"
        case "union_tag_invalid":
            return f"{value['name']!r} is not a choice. {suggest(str(value['name']), ALGORITHMS)}"
        case "model_type" | "model_attributes_type":
            return f"this is a section of keys, not {value!r}."
        case "value_error":
            return f"{problem['ctx']['error']}."
    return f"{problem['msg'].removeprefix('Input ')}, not {value!r}."


def _suggest_key(key: str) -> str:
    parent, _, name = re.sub(r"\.\d+(?=\.)", "", key).rpartition(".")
    section = re.sub(SET_NAME, "", parent)  # the schema's keys have no name of a set
    keys = {valid: valid.rpartition(".") for valid, _ in walk_keys()}
    alike = (valid for valid, parts in keys.items() if parts[2] == name and valid != key)
    if elsewhere := [valid for valid in alike if not valid.startswith("data.validation.")]:
        return f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    if (dotted := name.replace("_", ".", 1)) in keys:  # as verl's model.lora_rank
        return f"Did you mean '{dotted}'?"
    siblings = [parts[2] for parts in keys.values() if parts[0] == section]
    if nearest := difflib.get_close_matches(name, siblings, n=1):
        return f"Did you mean '{parent}{'.' * bool(parent)}{nearest[0]}'?"
    return f"Choose from: {', '.join(siblings)}."

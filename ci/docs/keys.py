"""The key reference of the docs, from the schema."""

import json
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from galley.recipe.algorithms import ALGORITHMS
from galley.recipe.keys import walk_keys

HEADER = "# Recipe keys\n\n<!-- Generated from the schema by `hatch run generate`. -->\n"
REPEATED_KEYS = (
    "data.train.columns.",
    *(f"data.validation.{key}" for key in ("source", "weight", "columns", "reward.")),
)


def key_reference() -> str:
    lines = [HEADER]
    for key, field in dict(walk_keys()).items():
        if "." not in key:
            lines.append(f"\n## {key}\n\n| Key | Default | Meaning |\n|---|---|---|\n")
            if key == "algorithm":
                lines.append(f"| `algorithm.name` | `grpo` | {_one_of(ALGORITHMS)} |\n")
        elif key != "algorithm.name" and not key.startswith(REPEATED_KEYS):
            default = "required" if field.is_required() else f"`{_as_yaml(field.default)}`"
            shown = key.replace("data.validation.", "data.validation.NAME.")
            lines.append(f"| `{shown}` | {default} | {_meaning(key, field)} |\n")
    return "".join(lines)


def _meaning(key: str, field: FieldInfo) -> str:
    words = (field.description or "").split()
    if get_origin(field.annotation) is Literal and len(choices := get_args(field.annotation)) > 1:
        words.append(_one_of(choices))
    if key.startswith("algorithm."):
        owners = (
            name for name, keys in ALGORITHMS.items() if key.split(".")[1] in keys.model_fields
        )
        words.insert(0, f"({', '.join(owners)})")
    return " ".join(words)


def _one_of(choices: Iterable[str]) -> str:
    return f"One of {', '.join(f'`{choice}`' for choice in choices)}."


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=lambda section: {})

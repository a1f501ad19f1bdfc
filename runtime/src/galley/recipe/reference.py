"""Prints the key reference of the docs from the schema."""

import json
from typing import Any, Literal, get_args, get_origin

from galley.recipe.keys import walk_keys

HEADER = "# Recipe keys\n\n<!-- Generated from the schema by `hatch run keys`. -->\n"


def key_reference() -> str:
    lines = [HEADER]
    for key, field in walk_keys():
        if "." not in key:
            lines.append(f"\n## {key}\n\n| Key | Default | Meaning |\n|---|---|---|\n")
            continue
        default = "required" if field.is_required() else f"`{_as_yaml(field.default)}`"
        meaning = " ".join((field.description or "").split())
        if (
            get_origin(field.annotation) is Literal
            and len(choices := get_args(field.annotation)) > 1
        ):
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        lines.append(f"| `{key}` | {default} | {meaning} |\n")
    return "".join(lines)


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    print(key_reference(), end="")

"""Takes out of a recipe's text what its parent already says. All else stays as it was typed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode

from galley.errors import InputError
from galley.recipe.files import parse_yaml
from galley.recipe.loading import validate
from galley.recipe.overlays import file_overlay, file_overlays, merge
from galley.recipe.schema import Recipe


def minimize(path: Path) -> tuple[str, list[str]]:
    """Returns the shortened text, and the keys that were removed."""
    *ancestors, _ = overlays = file_overlays(path)
    text, dropped = path.read_bytes().decode("utf-8-sig"), []
    if not ancestors:
        return text, []
    original = validate(overlays, str(path))

    def means_the_same(candidate: str) -> bool:
        try:
            overlay = file_overlay(parse_yaml(candidate, str(path)), path)
            return Recipe.model_validate(merge([*ancestors, overlay])) == original
        except (InputError, ValidationError):
            return False

    while found := next((cut for cut in _cuts(text) if means_the_same(cut[1])), None):
        dropped.append(found[0])
        text = found[1]
    return text, dropped


def _cuts(text: str) -> Iterator[tuple[str, str]]:
    """Yields each key with the text that is left without it. A section comes before its keys."""

    def within(mapping: Any, prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in mapping.value:
            if (name := f"{prefix}{key.value}") != "extends":
                cut = _cut_inline if mapping.flow_style else _cut_lines
                yield name, cut(text, key.start_mark.index, _end(value))
            if isinstance(value, MappingNode):
                yield from within(value, f"{name}.")

    return within(YAML(typ="safe", pure=True).compose(text), "")


def _end(node: Any) -> int:
    """Returns where a node's last value ends. A block's end mark would include later comments."""
    if isinstance(node.value, list) and node.value and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(node, MappingNode) else last)
    return int(node.end_mark.index)


def _cut_inline(text: str, start: int, end: int) -> str:
    before, after = text[:start], text[end:].lstrip(" ")
    if after.startswith(","):
        return before + after[1:].lstrip(" ")
    return before.rstrip(" ").removesuffix(",") + text[end:]


def _cut_lines(text: str, start: int, end: int) -> str:
    """Removes the lines of a key, but keeps each of their comments on a line of its own."""
    first = text.rfind("\n", 0, start) + 1
    last = text.find("\n", end - 1) + 1 or len(text)
    piece = text[first:last]
    values = [
        range(token.start_mark.index, token.end_mark.index)
        for token in YAML(typ="safe", pure=True).scan(piece)
    ]
    kept, offset = [], 0
    for line in piece.splitlines(keepends=True):
        marks = (
            n for n, c in enumerate(line) if c == "#" and not any(offset + n in v for v in values)
        )
        if (column := next(marks, None)) is not None:
            kept.append(line[: len(line) - len(line.lstrip(" "))] + line[column:])
        offset += len(line)
    return text[:first] + "".join(kept) + text[last:]

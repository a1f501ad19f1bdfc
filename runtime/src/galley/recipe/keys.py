"""The schema seen as a flat list of dotted keys."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic.fields import FieldInfo

from galley.recipe.schema import Recipe
from galley.recipe.section import Section


def sections_in(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for member in get_args(annotation) for section in sections_in(member)]


def walk_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key, sections included, parents first. A key of several algorithms comes for each."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for child in sections_in(field.annotation):
            yield from walk_keys(child, f"{prefix}{name}.")

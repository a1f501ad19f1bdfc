"""Lists the keys of the schema under their dotted names."""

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
    """Yields each section and then its keys. A key comes once for each algorithm that has it."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for child in sections_in(field.annotation):
            yield from walk_keys(child, f"{prefix}{name}.")

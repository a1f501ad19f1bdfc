"""Finds recipe files, and reads and writes their YAML."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter

from galley.errors import InputError, suggest
from galley.family.discovery import shipped_recipes

YAML_SUFFIXES = (".yaml", ".yml")
MAX_BYTES, MAX_LEVELS = 2**18, 32


def find_recipe(reference: str, beside: Path | None = None) -> Path:
    """Resolves a YAML file, `family/name` or a unique name; `beside` is searched first."""
    folder = beside or Path()
    if reference.lower().endswith(YAML_SUFFIXES):
        path = folder / Path(reference).expanduser()
        if not path.is_file():
            raise InputError(f"There is no recipe file {path}.")
        return path.resolve()
    if beside and (sibling := beside / f"{reference}.yaml").is_file():
        return sibling.resolve()
    shipped = shipped_recipes()
    matches = [name for name, path in shipped.items() if reference in (name, path.stem)]
    if len(matches) > 1:
        raise InputError(f"Several recipes are named '{reference}': {', '.join(matches)}.")
    if not shipped:
        raise InputError(f"There is no recipe '{reference}': no model family is installed.")
    if not matches:
        raise InputError(f"There is no recipe '{reference}'. {suggest(reference, shipped)}")
    return shipped[matches[0]].resolve()


def recipe_name(path: Path) -> str:
    names = (name for name, shipped in shipped_recipes().items() if shipped.resolve() == path)
    return next(names, path.stem)


def parse_yaml(source: str | Path, origin: str) -> Any:
    try:
        if (source.stat().st_size if isinstance(source, Path) else len(source)) > MAX_BYTES:
            raise InputError(f"{origin} is larger than {MAX_BYTES // 1024} KiB.")
        content = source.read_bytes() if isinstance(source, Path) else source
        _check_expansion(content, origin)
        return YAML(typ="safe", pure=True).load(content)
    except (YAMLError, ValueError, TypeError, OSError) as error:
        raise InputError(f"{origin} cannot be read as YAML: {error}") from None


def _check_expansion(content: str | bytes, origin: str) -> None:
    """Refuses YAML that its aliases would make too large or too deep, without expanding them."""
    anchored: dict[str | None, tuple[int, int]] = {}
    unclosed: list[tuple[str | None, int, int]] = []  # anchor, values before it, levels within
    values = 0
    for event in YAML(typ="safe", pure=True).parse(content):
        levels = 0
        if isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in unclosed):
                raise InputError(f"{origin}: the alias *{event.anchor} holds itself.")
            size, levels = anchored.get(event.anchor, (1, 0))
            values += size
        elif isinstance(event, events.ScalarEvent):
            anchored[event.anchor] = 1 + len(event.value), 0
            values += 1 + len(event.value)
        elif isinstance(event, events.CollectionStartEvent):
            unclosed.append((event.anchor, values, 0))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before, within = unclosed.pop()
            anchored[anchor] = values - before, (levels := within + 1)
        if unclosed:
            unclosed[-1] = (*unclosed[-1][:2], max(unclosed[-1][2], levels))
        if len(unclosed) + levels > MAX_LEVELS:
            raise InputError(f"{origin} is nested more than {MAX_LEVELS} deep.")
        if values > MAX_BYTES:
            raise InputError(f"{origin} is larger than {MAX_BYTES // 1024} KiB with its aliases.")


class _Readable(RoundTripRepresenter):
    """Writes text of several lines as a block, and never writes an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        is_block = "\n" in text and text.replace("\n", "").isprintable() and not text[0].isspace()
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if is_block else None)


_Readable.add_representer(str, _Readable.represent_text)


def dump_yaml(tree: dict[str, Any]) -> str:
    yaml = YAML()
    yaml.width = 4096
    yaml.Representer = _Readable
    text = io.StringIO()
    yaml.dump(tree, text)
    return text.getvalue()

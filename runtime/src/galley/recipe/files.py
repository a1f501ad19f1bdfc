"""Finding recipe files, and reading and writing their YAML."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter

from galley.errors import InputError, suggest
from galley.family.discovery import installed_families

YAML_SUFFIXES = (".yaml", ".yml")


def shipped_recipes() -> dict[str, Path]:
    """The recipes of every installed family, by `family/name`."""
    return {
        f"{family.name}/{path.stem}": path
        for family in installed_families().values()
        for path in sorted(family.recipes.glob("*.yaml"))
    }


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


def summary_of(path: Path) -> str:
    """The comment on a recipe's first line."""
    first_line = path.read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("#").strip() if first_line.startswith("#") else ""


def parse_yaml(source: str | Path, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(source)
    except (YAMLError, ValueError, OSError) as error:
        raise InputError(f"{origin} cannot be read as YAML: {error}") from None


class _Readable(RoundTripRepresenter):
    """Lines of text stay lines, and nothing becomes an alias."""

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

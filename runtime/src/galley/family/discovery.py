"""Finds the installed families through their entry points, and their recipes."""

from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from galley.errors import InputError, suggest
from galley.family.record import ModelFamily
from galley.family.tensors import Config


@cache
def installed_families() -> dict[str, ModelFamily]:
    families: list[ModelFamily] = [point.load() for point in entry_points(group="galley.families")]
    return {family.name: family for family in sorted(families, key=lambda family: family.name)}


def family_named(name: str) -> ModelFamily:
    families = installed_families()
    if name not in families:
        raise InputError(f"No installed family is named '{name}'. {suggest(name, families)}")
    return families[name]


def family_serving(config: Config, model: str) -> ModelFamily:
    architectures = config.get("architectures") or []
    families = installed_families().values()
    for family in families:
        if set(architectures) & set(family.architectures):
            return family
    installed = "; ".join(f"{f.name} ({', '.join(f.architectures)})" for f in families) or "none"
    raise InputError(
        f"{model} has the architecture {', '.join(architectures) or '(none given)'}, which no "
        f"installed family serves. Installed families: {installed}."
    )


def published_config(model: str) -> Config | None:
    configs = (family.published.get(model) for family in installed_families().values())
    return next(filter(None, configs), None)


def shipped_recipes() -> dict[str, Path]:
    """The recipes of every installed family, by `family/name`."""
    return {
        f"{family.name}/{path.stem}": path
        for family in installed_families().values()
        for path in sorted(family.recipes.glob("*.yaml"))
    }


def summary_of(path: Path) -> str:
    """The comment on a recipe's first line."""
    first_line = path.read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("#").strip() if first_line.startswith("#") else ""

"""Finds the installed families through their entry points, and their recipes."""

import logging
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from galley.errors import InputError, suggest
from galley.family.record import ModelFamily
from galley.family.tensors import Config

logger = logging.getLogger(__name__)


@cache
def _load_families() -> tuple[dict[str, ModelFamily], list[str]]:
    """Returns the families by name, and a sentence on each one that cannot be imported."""
    families: list[ModelFamily] = []
    failures = []
    for point in entry_points(group="galley.families"):
        try:
            if not isinstance(family := point.load(), ModelFamily):
                raise TypeError(f"{point.value} is not a ModelFamily")
            families.append(family)
        except Exception as error:  # one broken package must not stop the other families' runs
            package = point.dist.name if point.dist else point.module
            failures.append(
                f"The family '{point.name}' cannot be imported ({type(error).__name__}: {error}). "
                f"Reinstall or remove its package, {package}."
            )
    return {family.name: family for family in sorted(families, key=lambda f: f.name)}, failures


def installed_families() -> dict[str, ModelFamily]:
    return _load_families()[0]


@cache
def _warn_of_failures() -> None:
    """Warns once of broken families. A rank's successful lookup skips it, so ranks stay quiet."""
    for failure in _load_families()[1]:
        logger.warning("%s", failure)


def family_named(name: str) -> ModelFamily:
    _warn_of_failures()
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
    _warn_of_failures()
    raise InputError(
        f"{model} has the architecture {', '.join(architectures) or '(none given)'}, which no "
        f"installed family serves. Installed families: {installed}."
    )


def published_config(model: str) -> Config | None:
    configs = (family.published.get(model) for family in installed_families().values())
    return next(filter(None, configs), None)


def shipped_recipes() -> dict[str, Path]:
    """Returns the recipe files of every installed family, by `family/name`."""
    _warn_of_failures()
    return {
        f"{family.name}/{path.stem}": path
        for family in installed_families().values()
        for path in sorted(family.recipes.glob("*.yaml"))
    }


def summary_of(path: Path) -> str:
    """Returns the comment on a recipe's first line."""
    first_line = path.read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("#").strip() if first_line.startswith("#") else ""

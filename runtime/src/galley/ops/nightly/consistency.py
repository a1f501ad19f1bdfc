"""Checks that recipes, nightly drivers, suites and guides agree with each other."""

from collections.abc import Iterator
from pathlib import Path

from galley.errors import InputError
from galley.family.discovery import installed_families, shipped_recipes
from galley.ops.nightly.driver import NightlyDriver, installed_drivers
from galley.ops.nightly.suites import Suite, device_hours, read_suites
from galley.recipe import Recipe, load_recipe
from galley.recipe.minimize import minimize
from galley.recipe.naming import derived_name, is_cluster_recipe, name_agrees

ROUNDING_HOURS = 1e-9


def recipe_problems(suites_file: Path | None) -> list[str]:
    drivers = installed_drivers()
    problems = list(_membership_problems(read_suites(suites_file), drivers))
    for name, path in shipped_recipes().items():
        try:
            recipe = load_recipe(name)
        except InputError as error:
            problems.append(str(error))
            continue
        if dropped := minimize(path)[1]:
            problems.append(f"{name} repeats its parent in {', '.join(dropped)}.")
        if is_cluster_recipe(path.stem, recipe):
            problems += _cluster_problems(name, path, recipe, drivers)
    return problems


def suite_problems(suites: dict[str, Suite], drivers: dict[str, NightlyDriver]) -> list[str]:
    problems = list(_membership_problems(suites, drivers))
    for name, suite in suites.items():
        hours = device_hours(suite, drivers)
        if (excess := hours - suite.cap_device_hours) > ROUNDING_HOURS:
            problems.append(
                f"The suite {name} takes {hours:g} device-hours, {excess:g} over its cap of "
                f"{suite.cap_device_hours:g}. Shorten a driver, or raise the cap."
            )
    return problems


def _cluster_problems(
    name: str, path: Path, recipe: Recipe, drivers: dict[str, NightlyDriver]
) -> Iterator[str]:
    if not name_agrees(path.stem, recipe):
        yield f"{name} is misnamed: its content is that of {derived_name(recipe)}."
    claimed = set(recipe.cluster.platforms)
    if not claimed:
        yield f"{name} does not say in cluster.platforms what it is for."
    driven = {driver.content.platform for driver in drivers.values() if driver.recipe_name == name}
    for platform in sorted(claimed - driven):
        yield f"{name} has no driver for {platform}."
    for other in sorted(driven - claimed):
        yield f"{name} has a driver for {other}, which cluster.platforms does not name."
    # A package's guide lies beside its pyproject.toml, and is not installed with it.
    if package := next((p for p in path.parents[:4] if (p / "pyproject.toml").is_file()), None):
        guide = package / "guide.md"
        if not guide.is_file() or f"| `{path.stem}`" not in guide.read_text(encoding="utf-8"):
            yield f"{name} has no row in {guide}."


def _membership_problems(
    suites: dict[str, Suite], drivers: dict[str, NightlyDriver]
) -> Iterator[str]:
    listed = [name for suite in suites.values() for name in suite.drivers]
    recipes = shipped_recipes()
    for name, driver in drivers.items():
        if listed.count(name) != 1:
            yield f"The driver {name} is in {listed.count(name)} suites, and must be in one."
        if driver.recipe_name not in recipes:
            yield f"The driver {name} names {driver.recipe_name}, which does not exist."
    for name in listed:
        if name not in drivers and name.partition("/")[0] in installed_families():
            yield f"A suite names the driver {name}, which does not exist."

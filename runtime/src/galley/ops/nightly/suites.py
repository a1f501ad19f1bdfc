"""Loads suites, which say which nightly drivers run together and what they may cost."""

from pathlib import Path

from pydantic import NonNegativeFloat

from galley.errors import InputError, suggest
from galley.ops.nightly.driver import NightlyDriver, validated
from galley.recipe.files import parse_yaml
from galley.recipe.section import Section, Text

SUITES_FILE = Path("ci/suites.yaml")


class Suite(Section):
    cap_device_hours: NonNegativeFloat
    drivers: list[Text]


def read_suites(path: Path | None) -> dict[str, Suite]:
    path = path or SUITES_FILE
    if not path.is_file():
        raise InputError(f"There is no {path}. Run this in Galley's checkout, or give --suites.")
    tree = parse_yaml(path, str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold a section for each suite.")
    return {str(name): validated(Suite, content, path) for name, content in tree.items()}


def suite_named(name: str, suites: dict[str, Suite]) -> Suite:
    if name not in suites:
        raise InputError(f"There is no suite '{name}'. {suggest(name, suites)}")
    return suites[name]


def device_hours(suite: Suite, drivers: dict[str, NightlyDriver]) -> float:
    return sum(drivers[name].device_hours for name in suite.drivers if name in drivers)

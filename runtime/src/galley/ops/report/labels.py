"""Compares the recipes of several runs, and labels each run by the keys in which it differs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from galley.credentials import SECRET_NAME, redacted_urls, words_hold_secret

MAX_LABEL_KEYS, MAX_LABEL_VALUE = 3, 40
HIDDEN, ABSENT = "[hidden]", "(not set)"
# These say where a run is and what it logs, which explains no difference between curves.
UNTELLING_KEYS = ("run.dir", "logging.", "checkpoint.")
# A change of one of these brings other changes with it, so it makes the better label.
LEADING_KEYS = ("algorithm.name", "model", "model.path", "trainer.backend", "rollout.engine")


@dataclass(frozen=True)
class Setting:
    """A recipe key, with its value in each run as text that holds no secret."""

    key: str
    values: list[str]
    differs: bool


def compare_recipes(recipes: Sequence[Mapping[str, Any]]) -> list[Setting]:
    flat = [_flattened(recipe) for recipe in recipes]
    settings = []
    for key in dict.fromkeys(key for keys in flat for key in keys):
        values = [keys.get(key) for keys in flat if keys]
        texts = [_shown(key, keys[key]) if key in keys else ABSENT for keys in flat]
        settings.append(Setting(key, texts, any(value != values[0] for value in values)))
    return settings


def label_runs(names: Sequence[str], recipes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns a label for each run, which has its name too if the keys do not tell it apart."""
    differing = [
        setting
        for setting in compare_recipes(recipes)
        if setting.differs and not setting.key.startswith(UNTELLING_KEYS)
    ]
    chosen = differing if len(differing) <= MAX_LABEL_KEYS else _most_telling(differing)
    labels = [
        ", ".join(f"{setting.key}={_shortened(setting.values[number])}" for setting in chosen)
        if recipe
        else ""
        for number, recipe in enumerate(recipes)
    ]
    if more := len(differing) - len(chosen):
        labels = [label and f"{label} and {more} more" for label in labels]
    if all(labels) and len(set(labels)) == len(labels):
        return labels
    return [
        f"{name}: {label}" if label else name for name, label in zip(names, labels, strict=True)
    ]


def _most_telling(settings: Sequence[Setting]) -> list[Setting]:
    """Picks keys one at a time, each the one that tells the most runs apart."""
    chosen: list[Setting] = []

    def merit(setting: Setting) -> tuple[int, bool, bool]:
        labels = set(zip(*(each.values for each in (*chosen, setting)), strict=True))
        # A key that a recipe lacks is often just newer than the release that wrote the recipe.
        return len(labels), setting.key in LEADING_KEYS, ABSENT not in setting.values

    while len(chosen) < MAX_LABEL_KEYS:
        chosen.append(max((setting for setting in settings if setting not in chosen), key=merit))
    return chosen


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Returns each value under its dotted key. The mappings in a list get numbers for names."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and value:
            flat |= _flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _shown(key: str, value: Any) -> str:
    items = value if isinstance(value, list) else [value]
    words = [item for item in items if isinstance(item, str)]
    if words and (SECRET_NAME.search(key) or words_hold_secret(words)):
        return HIDDEN
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return redacted_urls(text) if "://" in text else text


def _shortened(text: str) -> str:
    """Keeps the end of a long value, which for a path is the part that differs."""
    line = " ".join(text.split())
    return line if len(line) <= MAX_LABEL_VALUE else f"…{line[1 - MAX_LABEL_VALUE :]}"

"""Turns a name or a file, with overrides, into a validated Recipe."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from galley.credentials import looks_secret, words_hold_secret
from galley.errors import InputError
from galley.recipe.files import find_recipe, recipe_name
from galley.recipe.identity import UNNAMED_KEYS, default_run_dir, differences
from galley.recipe.limits import check_limits
from galley.recipe.messages import explain
from galley.recipe.overlays import Overlay, file_overlays, has_lora, leaves, merge, parse_overrides
from galley.recipe.paths import COMMAND_KEY, absolute_paths
from galley.recipe.schema import Recipe
from galley.recipe.stored import RECIPE_FILE, is_stored_recipe

logger = logging.getLogger(__name__)


def load_recipe(recipe: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Loads `family/name`, a unique name or a YAML file, and applies `key=value` overrides.

    Raises InputError, naming the file and key, when the result is not a valid recipe.
    """
    if isinstance(overrides, str):
        raise TypeError(f"overrides is a list of strings: write [{overrides!r}]")
    path = find_recipe(os.fspath(recipe))
    written = file_overlays(path)
    overlays = [*written, parse_overrides(overrides)]
    loaded = validate(overlays, str(path))
    check_limits(loaded)
    _warn_of_inherited_rates(loaded, overlays)
    if loaded.run.dir is not None:
        return loaded
    try:
        as_written = validate(written, str(path))
    except InputError:  # the file is whole only with its overrides
        as_written = None
    run_dir = default_run_dir(recipe_name(path), as_written, loaded)
    if as_written is None or differences(as_written, loaded, UNNAMED_KEYS):
        run_dir = _moved_run(Path(run_dir), loaded) or run_dir
    return loaded.with_keys("run", dir=run_dir)


def _warn_of_inherited_rates(recipe: Recipe, overlays: Sequence[Overlay]) -> None:
    """Warns if LoRA is switched on or off over optimizer keys that were chosen before that."""
    states = [has_lora(dict(leaves(merge(overlays[:n])))) for n in range(len(overlays) + 1)]
    if not (switches := [n for n in range(len(overlays)) if states[n] != states[n + 1]]):
        return
    before, since, lr = overlays[: switches[-1]], overlays[switches[-1] :], recipe.optimizer.lr
    if not any(overlay.sets("optimizer.lr") for overlay in since):
        logger.warning(
            "LoRA usually needs ten times the learning rate of full training, and optimizer.lr=%g "
            "is left over from %s. Consider optimizer.lr=%g.",
            *((lr, "full training", 10 * lr) if recipe.lora.is_set else (lr, "LoRA", lr / 10)),
        )
    for key in ("lr_scale", "no_weight_decay"):
        if merge(before).get("optimizer", {}).get(key):
            logger.warning("The inherited optimizer.%s is dropped, since other tensors train.", key)


def _moved_run(default: Path, recipe: Recipe) -> str | None:
    """Finds the run's folder in a moved project, where its name is a hash of the old paths."""
    if default.exists() or not absolute_paths(recipe.model_dump(mode="json")):
        return None
    name = default.name.rpartition("-")[0]
    for file in sorted(default.parent.glob(f"*/{RECIPE_FILE}")):
        if re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{6}}", file.parent.name):
            with suppress(InputError):  # another run's fault is not this one's
                stored = validate(file_overlays(file), str(file))
                if is_stored_recipe(file) and not differences(stored, recipe, UNNAMED_KEYS):
                    return str(file.parent)
    return None


def validate(overlays: Sequence[Overlay], origin: str) -> Recipe:
    for overlay in overlays:
        for key in _keys_of_secrets(overlay.tree):
            raise InputError(
                f"{overlay.origin}: {key} looks like a token or a key, and a recipe is "
                "stored with its "
                "run. Put it in an environment variable, which a reward or a tool can read."
                + " In a server's URL or command, write it as ${NAME}."
                * (key == COMMAND_KEY)
            )
    try:
        return Recipe.model_validate(merge(overlays))
    except ValidationError as error:
        raise InputError(explain(error, overlays, origin)) from None


def _keys_of_secrets(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _keys_of_secrets(item, f"{key}.{name}".lstrip("."))
    elif key == COMMAND_KEY:
        for server in value if isinstance(value, list) else [value]:
            if words_hold_secret(map(str, server if isinstance(server, list) else [server])):
                yield key
    elif isinstance(value, list):
        for item in value:
            yield from _keys_of_secrets(item, key)
    elif isinstance(value, str) and looks_secret(key, value):
        yield key

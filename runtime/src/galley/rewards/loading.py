"""Finds the function that `reward.function` names."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from galley import rewards
from galley.errors import InputError, suggest

RewardFunction = Callable[[str, Mapping[str, Any]], Any]


def load_reward(reference: str) -> RewardFunction:
    file, separator, name = reference.rpartition(":")
    if not separator:
        if reference not in rewards.__all__:
            raise InputError(
                f"There is no built-in reward '{reference}'. {suggest(reference, rewards.__all__)} "
                "Your own is written file.py:name."
            )
        built_in: RewardFunction = getattr(rewards, reference)
        return built_in
    functions: dict[str, RewardFunction] = {
        key: value for key, value in _run_file(Path(file)).items() if callable(value)
    }
    if name not in functions:
        raise InputError(f"{file} has no function '{name}'. {suggest(name, functions)}")
    return functions[name]


def _run_file(path: Path) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"galley_reward_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"There is no Python file {path.resolve()} to take the reward from.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules that lie beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path} does not load: {type(error).__name__}: {error}") from None
    return vars(module)

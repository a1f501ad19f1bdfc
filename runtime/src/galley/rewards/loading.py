"""Finds the function that `reward.function` names."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from galley import rewards
from galley.errors import InputError, suggest

RewardFunction = Callable[[str, Mapping[str, Any]], Any]


def load_reward(reference: str, arguments: Mapping[str, Any]) -> RewardFunction:
    function = _find(reference)
    signature = inspect.signature(function)
    is_verl = "solution_str" in signature.parameters

    def call(response: str, row: Mapping[str, Any], target: Callable[..., Any] = function) -> Any:
        if not is_verl:
            return target(response, row, **arguments)
        offered = {
            "data_source": row.get("data_source"),
            "solution_str": response,
            "ground_truth": row.get("answer"),
            "extra_info": row.get("extra_info") or {},
        }
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        wanted = {k: v for k, v in offered.items() if takes_any or k in signature.parameters}
        return target(**wanted, **arguments)

    try:
        call("", {}, signature.bind)
    except TypeError as error:
        raise InputError(
            f"The reward {reference}{signature} cannot be called: {error}. It should take "
            "(response, row), or the arguments of verl's compute_score, and then its own."
        ) from None
    return call


def _find(reference: str) -> RewardFunction:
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

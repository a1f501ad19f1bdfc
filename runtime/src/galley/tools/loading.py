"""Finds an agent's tools, environments and program, by TRL's conventions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from galley.errors import InputError, suggest
from galley.tools import builtin
from galley.user_code import run_file

Function = Callable[..., Any]
Schema = dict[str, Any]

HOOKS = ("reset", "get_reward", "get_user_message")
"""These methods of an environment are for Galley to call. Its other public ones are tools."""


@dataclass(frozen=True)
class EnvironmentInfo:
    class_name: str
    has_reward: bool
    answers_as_user: bool
    schemas: list[Schema]


@dataclass(frozen=True)
class AgentCode:
    """Holds the user's objects. Only the tool workers ever have them."""

    tools: dict[str, Function]
    factories: dict[str | None, Function]
    """Each environment's factory is under its name. A single one has the name None."""
    program: Function | None

    @classmethod
    def load(cls, tools: Sequence[str], environment: str | None, program: str | None) -> Self:
        functions: dict[str, Function] = {}
        for reference in tools:
            function = _callable(_find("agent.tools", reference), reference)
            name = getattr(function, "__name__", reference.rpartition(":")[2])
            if name in functions:
                raise InputError(f"agent.tools: two tools are named '{name}'.")
            functions[name] = function
        found = _find("agent.environment", environment) if environment else {}
        named = found if isinstance(found, Mapping) else {None: found}
        if environment and not named:
            raise InputError(f"agent.environment: {environment} is an empty dict.")
        factories = {name: _callable(each, str(environment)) for name, each in named.items()}
        return cls(functions, factories, _program(program) if program else None)


def tools_of(environment: object) -> dict[str, Function]:
    # The class is listed, since listing the instance would evaluate its properties.
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {n: getattr(environment, n) for n in names if n not in HOOKS and not n.startswith("_")}


def describe_environment(environment: object) -> EnvironmentInfo:
    name = type(environment).__name__
    hooks = {hook for hook in HOOKS if callable(getattr(environment, hook, None))}
    if "reset" not in hooks:
        raise InputError(f"agent.environment: {name} has no method reset(self, **row).")
    try:
        schemas = schemas_of(tools_of(environment))
    except InputError as error:
        raise InputError(
            f"{error}\nEach public method of {name} is a tool, except {', '.join(HOOKS)}. "
            "Begin a helper's name with _."
        ) from None
    return EnvironmentInfo(name, "get_reward" in hooks, "get_user_message" in hooks, schemas)


def schemas_of(tools: Mapping[str, Function]) -> list[Schema]:
    """Returns the schemas that `apply_chat_template` would make of these functions."""
    schemas = []
    for name, function in tools.items():
        from transformers.utils.chat_template_utils import get_json_schema  # slow to import

        try:
            schema = get_json_schema(function)
        except Exception as error:
            raise InputError(
                f"The tool '{name}' needs a type hint for each argument, and a docstring with a "
                f"line for each under 'Args:'. {error}"
            ) from None
        schema["function"]["name"] = name  # a method may be another name for a function
        schemas.append(schema)
    return schemas


def _find(key: str, reference: str) -> Any:
    file, separator, name = reference.rpartition(":")
    if not separator:
        if name not in builtin.__all__:
            raise InputError(
                f"{key}: '{name}' is not built in. {suggest(name, builtin.__all__)} "
                "Your own is written file.py:name."
            )
        return getattr(builtin, name)
    if not file.endswith(".py"):
        raise InputError(f"{key}: write {reference} as file.py:name.")
    variables = run_file(Path(file))
    if name not in variables:
        hint = suggest(name, (found for found, value in variables.items() if callable(value)))
        raise InputError(f"{key}: {file} has no '{name}'. {hint}")
    return variables[name]


def _callable(value: Any, reference: str) -> Function:
    if not callable(value):
        raise InputError(f"{reference} must be a function or a class, not {value!r:.80}.")
    function: Function = value
    return function


def _program(reference: str) -> Function:
    function = _callable(_find("agent.function", reference), reference)
    try:
        inspect.signature(function).bind({}, "")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"agent.function: {reference} must take (row, base_url): {error}."
        ) from None
    return function

"""Data and rewards that a program passes as Python objects, in place of the recipe's own."""

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from galley import rewards
from galley.data.python_rows import PythonRows
from galley.errors import InputError
from galley.recipe import Recipe
from galley.recipe.hub_names import HOLDOUT, PYTHON_PREFIX
from galley.recipe.loading import validate
from galley.recipe.overlays import Overlay
from galley.recipe.reward import RewardTerm
from galley.rewards.pickling import pickle_functions

logger = logging.getLogger(__name__)


class PythonInputs:
    """Checks the `data`, `validation` and `reward` arguments, and gives each a name.

    A recipe refers to them as `python:data`, `python:validation` and `python:<function name>`.
    """

    def __init__(self, data: Any = None, validation: Any = None, reward: Any = None) -> None:
        self.tables = {
            PYTHON_PREFIX + keyword: PythonRows(keyword, table)
            for keyword, table in (("data", data), ("validation", validation))
            if table is not None
        }
        self._rewards = {} if reward is None else _name_rewards(reward)
        self.pickled_rewards = pickle_functions(self._rewards) if self._rewards else None

    def apply(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with these objects named in it, as the run folder stores it.

        They act as overrides of `data.train`, `data.validation` and `reward.function` would.
        """
        changes = {"data": self._data_changes(recipe), "reward": self._reward_changes(recipe)}
        if not any(changes.values()):
            return recipe
        overlays = [
            Overlay("the recipe", recipe.model_dump(mode="json")),
            Overlay("Python", changes),
        ]
        return validate(overlays, "the recipe")

    @property
    def reward_sources(self) -> dict[str, str]:
        """The source code of each reward, where Python can find it."""
        sources = {}
        for name, function in self._rewards.items():
            inner = _unwrapped(function)
            code = inner if inspect.isroutine(inner) else type(inner).__call__
            with suppress(OSError, TypeError):
                sources[name] = inspect.getsource(code)
        return {name: text for name, text in sources.items() if name.startswith(PYTHON_PREFIX)}

    def _data_changes(self, recipe: Recipe) -> dict[str, str]:
        data, changes = recipe.data, {}
        for key, keyword, sources in (
            ("train", "data", data.sources),
            ("validation", "validation", data.validation_sources),
        ):
            name = PYTHON_PREFIX + keyword
            if name in self.tables and not any(name in source.names for source in sources):
                changes[key] = name
                if getattr(data, key) != HOLDOUT:
                    old = ", ".join(source.name for source in sources) or "null"
                    logger.warning("%s= replaces the recipe's data.%s: %s.", keyword, key, old)
        return changes

    def _reward_changes(self, recipe: Recipe) -> dict[str, Any]:
        if not self._rewards:
            return {}
        if not recipe.algorithm.needs.rollouts:
            raise InputError(f"reward= has no effect: {recipe.algorithm.name} samples nothing.")
        settings = recipe.reward
        # A recipe that already names one of the functions gives it a weight and arguments.
        written = {term.function: term for term in settings.terms}
        first, *others = (written.get(name, RewardTerm(function=name)) for name in self._rewards)
        if settings.function not in self._rewards:
            is_named = "function" in settings.model_fields_set and settings.function
            if is_named:
                keys = "reward.function" + " and reward.arguments" * bool(settings.arguments)
                logger.warning("reward= replaces the recipe's %s: %s.", keys, settings.function)
            if first.function not in written:
                arguments = {} if is_named else settings.arguments
                first = RewardTerm(
                    function=first.function, weight=settings.weight, arguments=arguments
                )
        others += [term for term in settings.extra if term.function not in self._rewards]
        return first.model_dump() | {"extra": [term.model_dump() for term in others]}


def _name_rewards(reward: Any) -> dict[str, Callable[..., Any]]:
    """Returns the functions under the names that the recipe and the metrics give them."""
    functions = reward if isinstance(reward, list | tuple) and reward else [reward]
    named: dict[str, Callable[..., Any]] = {}
    for function in functions:
        if not callable(function):
            raise InputError(
                f"reward= takes a function or a list of functions, not {function!r:.80}. "
                "The built-in ones are in galley.rewards."
            )
        inner = _unwrapped(function)
        label = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        taken = {name.removeprefix(PYTHON_PREFIX) for name in named}
        numbered = (f"{label}_{number}" for number in range(2, len(functions) + 1))
        label = next(name for name in (label, *numbered) if name not in taken)
        # Under its own name, a built-in reward also has the rows' references checked.
        is_built_in = function is getattr(rewards, label, None)
        named[label if is_built_in else PYTHON_PREFIX + label] = function
    return named


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, partial) else function

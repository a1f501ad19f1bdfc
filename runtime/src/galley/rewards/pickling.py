"""Carries the reward functions of a script or a notebook to the reward workers."""

import io
import pickle
from collections.abc import Callable, Mapping
from functools import _lru_cache_wrapper, lru_cache
from typing import Any

import cloudpickle

from galley.errors import InputError

Functions = Mapping[str, Callable[..., Any]]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Pickle would send a function under `functools.cache` by a name that no worker can import.
        if isinstance(value, _lru_cache_wrapper) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def pickle_functions(functions: Functions) -> bytes:
    """Pickles the functions together, so that they still share their global variables."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(dict(functions))
    except Exception as error:
        if len(functions) > 1:  # find the one at fault
            for name, function in functions.items():
                pickle_functions({name: function})
        raise InputError(
            f"The reward {', '.join(functions)} cannot be sent to the reward workers: {error}. "
            "Everything that it refers to is pickled, so create a client, a lock or an open file "
            "inside the function, or in a helper under functools.cache."
        ) from None
    return buffer.getvalue()


def unpickle_functions(pickled: bytes) -> Functions:
    try:
        functions: Functions = pickle.loads(pickled)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"reward= does not load in a reward worker: {type(error).__name__}: {error}"
        ) from None
    return functions

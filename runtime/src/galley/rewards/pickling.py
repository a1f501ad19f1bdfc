"""Carries the reward functions of a script or a notebook to the reward workers."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

from galley.errors import InputError
from galley.pickling import dumps

Functions = Mapping[str, Callable[..., Any]]


def pickle_functions(functions: Functions) -> bytes:
    """Pickles the functions together, so that they still share their global variables."""
    try:
        return dumps(dict(functions))
    except Exception as error:
        if len(functions) > 1:  # find the one at fault
            for name, function in functions.items():
                pickle_functions({name: function})
        raise InputError(
            f"The reward {', '.join(functions)} cannot be sent to the reward workers: {error}. "
            "Everything that it refers to is pickled, so create a client, a lock or an open file "
            "inside the function, or in a helper under functools.cache."
        ) from None


def unpickle_functions(pickled: bytes) -> Functions:
    try:
        functions: Functions = pickle.loads(pickled)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"reward= does not load in a reward worker: {type(error).__name__}: {error}"
        ) from None
    return functions

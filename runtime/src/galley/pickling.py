"""Pickles what workers are sent, including functions that a script or a notebook defines."""

import io
import sys
from collections.abc import Callable
from functools import _lru_cache_wrapper, lru_cache
from typing import Any

import cloudpickle

ARRAY_DTYPES = ("torch.bool", "torch.int32", "torch.int64", "torch.float32", "torch.float64")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Pickle would send a function under `functools.cache` by a name that no worker can import.
        if isinstance(value, _lru_cache_wrapper) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        # A tensor goes as a NumPy array, since torch's own pickling is many times slower and sends
        # all the storage behind a view. NumPy stops that storage from being resized, so pass a copy
        # of any tensor that may be offloaded.
        torch = sys.modules.get("torch")  # reward workers do without it
        if (
            torch
            and type(value) is torch.Tensor
            and value.is_cpu
            and not value.requires_grad
            and str(value.dtype) in ARRAY_DTYPES
        ):
            return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def dumps(value: Any) -> bytes:
    """Returns bytes that `pickle.loads` reads."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()

"""Pickles tasks and results, including functions that a script or a notebook defines."""

import io
from typing import Any

import cloudpickle
import torch

AS_ARRAYS = (torch.bool, torch.int64, torch.float32, torch.float64)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Pickles a plain tensor as a NumPy array.

        torch's own way is many times slower, and sends all the storage behind a view. The storage
        can never be resized again, so send only copies of tensors that may be offloaded.
        """
        is_plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
        if is_plain and value.dtype in AS_ARRAYS:
            return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """Returns bytes that `pickle.loads` reads."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()

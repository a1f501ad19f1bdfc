"""Tasks and results as bytes, which `pickle.loads` reads."""

import io
import pickle
from typing import Any

import torch

AS_ARRAYS = (torch.bool, torch.int64, torch.float32, torch.float64)


class _Pickler(pickle.Pickler):
    """Not multiprocessing's, which would keep a file descriptor open for each tensor."""

    def reducer_override(self, value: Any) -> Any:
        """torch's own way is many times slower, and sends all the storage behind a view.

        The storage can never be resized again, so send only copies of what may be offloaded.
        """
        is_plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
        if is_plain and value.dtype in AS_ARRAYS:
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def encode(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()

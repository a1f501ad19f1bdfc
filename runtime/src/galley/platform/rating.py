"""The rate of a device that has no data sheet here."""

import time
from functools import cache

import torch

LONG_ENOUGH_SECONDS, LARGEST_SIZE, REPEATS = 0.004, 12288, 16


@cache
def measured_flops(dtype: torch.dtype, device: torch.device) -> float:
    """Of its fastest square matrix product."""
    size, best = 192, 0.0
    while True:
        matrix = torch.ones(size, size, dtype=dtype, device=device)
        seconds = min(_product_seconds(matrix) for _ in range(REPEATS))
        best = max(best, 2 * size**3 / seconds)
        if seconds > LONG_ENOUGH_SECONDS or size == LARGEST_SIZE:
            return best
        size *= 2


def _product_seconds(matrix: torch.Tensor) -> float:
    started = time.perf_counter()
    (matrix @ matrix)[0, 0].item()  # waits for the device
    return time.perf_counter() - started

"""The rate of a device that has no data sheet here."""

import time
from collections.abc import Callable
from functools import cache

import torch

LONG_ENOUGH_SECONDS, LARGEST_SIZE, REPEATS, SOARING = 0.004, 12288, 16, 3
Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@cache
def measured_flops(product: Product, dtype: torch.dtype, device: torch.device) -> float:
    """Of its fastest square matrix product."""
    size, best = 192, 0.0
    while True:
        matrix = torch.ones(size, size, dtype=dtype, device=device)
        seconds = min(_product_seconds(product, matrix) for _ in range(REPEATS))
        rate = 2 * size**3 / seconds
        # While a fixed cost sets the time, such as threads that share a core, the rate soars.
        is_settled = seconds > LONG_ENOUGH_SECONDS and rate < SOARING * best
        best = max(best, rate)
        if is_settled or size == LARGEST_SIZE:
            return best
        size *= 2


def _product_seconds(product: Product, matrix: torch.Tensor) -> float:
    started = time.perf_counter()
    product(matrix, matrix)[0, 0].item()  # waits for the device
    return time.perf_counter() - started

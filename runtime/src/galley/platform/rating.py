"""Measures the peak FLOP/s of a device that `galley.hardware` does not list."""

import time
from collections.abc import Callable
from functools import cache

import torch

LONG_ENOUGH_SECONDS, LARGEST_SIZE, MAX_GROWTH = 0.004, 12288, 3
# Ranks that share a few cores, as in a rehearsal, would spend seconds on all the repeats.
MIN_REPEATS, MAX_REPEATS, SECONDS_PER_SIZE = 3, 16, 0.2
Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@cache
def measured_flops(product: Product, dtype: torch.dtype, device: torch.device) -> float:
    """Returns the best FLOP/s of square matrix products of growing size."""
    size, best = 192, 0.0
    while True:
        matrix = torch.ones(size, size, dtype=dtype, device=device)
        times = [_product_seconds(product, matrix) for _ in range(MIN_REPEATS)]
        while len(times) < MAX_REPEATS and sum(times) < SECONDS_PER_SIZE:
            times.append(_product_seconds(product, matrix))
        seconds = min(times)
        rate = 2 * size**3 / seconds
        # While a fixed cost sets the time, the rate still grows steeply with the size.
        is_settled = seconds > LONG_ENOUGH_SECONDS and rate < MAX_GROWTH * best
        best = max(best, rate)
        if is_settled or size == LARGEST_SIZE:
            return best
        size *= 2


def _product_seconds(product: Product, matrix: torch.Tensor) -> float:
    started = time.perf_counter()
    product(matrix, matrix)[0, 0].item()  # waits for the device
    return time.perf_counter() - started

"""The shop's tools, each of which first sleeps for a long-tailed time."""

import functools
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shop

MEDIAN_FILE = "SHOP_MEDIAN_SECONDS_FILE"
"""This variable names a file, since the median changes while the tools' processes live."""


def delay(median: float, randomness: Any) -> float:
    return median * randomness.lognormvariate(0, 1)


def _slowed(tool: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(tool)
    def slow(**arguments: Any) -> str:
        time.sleep(delay(float(Path(os.environ[MEDIAN_FILE]).read_text()), random))
        return tool(**arguments)

    return slow


get_order, track_parcel, search_policy, refund_order = map(_slowed, shop.TOOLS)

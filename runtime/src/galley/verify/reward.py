"""The rehearsal's reward. Random weights earn nothing on a real task, and get no gradient."""

import zlib
from collections.abc import Mapping
from typing import Any


def hashed(response: str, row: Mapping[str, Any]) -> float:
    return zlib.crc32(response.encode()) / 2**32

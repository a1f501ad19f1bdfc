"""Derives every seed from the run's seed and a label, so that no random state needs saving."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1

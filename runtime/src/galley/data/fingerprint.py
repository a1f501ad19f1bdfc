"""Fingerprints a source's rows, so that a run does not resume on other data."""

import json
import logging
import zlib
from collections.abc import Iterator
from typing import Any

from galley.data.prompts import WHOLE_UP_TO_ROWS, PromptSet, sampled_rows
from galley.errors import InputError

logger = logging.getLogger(__name__)


def fingerprint_table(part: PromptSet) -> dict[str, Any]:
    """Returns the checksums of the sampled rows, and the rows that this start found to be bad.

    Where every row is compared, the bytes are not, so new line ends do not count as a change.
    """
    count = len(part.rows)
    return {
        "count": count,
        "rows": [_checksum(part, index) for index in sampled_rows(count)],
        "bytes": part.rows.digest if count > WHOLE_UP_TO_ROWS else None,
        "bad": sorted(index for index, row in part.summaries.items() if row.problem),
    }


def table_changes(before: dict[str, Any], now: dict[str, Any], part: PromptSet) -> Iterator[str]:
    """Yields each way in which a source has changed. Mending its bad rows is not one."""
    if before["count"] != now["count"]:
        yield f"it had {before['count']} rows, and has {now['count']}"
        return
    indices, checksums = sampled_rows(now["count"]), now["rows"]
    if "bad" not in before:  # recorded by Galley 0.1
        checksums = [_checksum(part, index, legacy=True) for index in indices]
    were_bad = {*before.get("bad", ()), *part.bad_rows.rows_of(before["bytes"] or "")}
    pairs = zip(indices, before["rows"], checksums, strict=True)
    changed = [index for index, old, new in pairs if old != new]
    if different := [index for index in changed if index not in were_bad]:
        first = part.rows.where(different[0])
        yield f"{len(different)} of {len(indices)} rows compared differ, first {first}"
    elif changed or before["bytes"] != now["bytes"]:
        mended = [index for index in sorted(were_bad) if not part.summary(index).problem]
        if mended:
            logger.warning(
                "Bad rows that have been mended: %d (first %s). The run goes on with the changed "
                "data, of which %d of %d rows were compared.",
                *(len(mended), part.rows.where(mended[0]), len(indices), now["count"]),
            )
        elif before["bytes"] != now["bytes"]:
            yield "its bytes differ" if part.rows.files else "its rows differ"


def _checksum(part: PromptSet, index: int, *, legacy: bool = False) -> int | None:
    shard, own_index = part.rows.locate(index)
    try:
        row = shard[own_index]
    except InputError:
        return None
    if legacy and hasattr(shard, "legacy_row"):
        row = shard.legacy_row(own_index)
    return zlib.crc32(json.dumps(dict(row), sort_keys=True, default=str).encode())

"""Names the rows that cannot be used, keeps a list of them, and stops a run that has too many."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from galley.errors import InputError

logger = logging.getLogger(__name__)

MAX_WARNINGS = 10
# A share of fewer rows says little of a large source, so it is taken of at least this many.
MIN_ROWS_JUDGED = 1000


def check_bad_share(bad: int, rows: int, limit: float, example: str, *, whole: bool) -> None:
    """Raises if too many of the rows read are bad. `whole` says that the source has no others."""
    if bad > limit * (rows if whole else max(rows, MIN_ROWS_JUDGED)):
        raise InputError(
            f"{example}\nBad rows: {bad} of the {rows} read, which is above "
            f"data.max_bad_fraction={limit:g}. Mend them where they stand, or raise that key to "
            "skip them."
        )


class BadRowLog:
    """Records the bad rows that training has met. `file` keeps them across restarts."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._named: set[str] = set()
        self._recorded: set[tuple[str | None, int, str]] = set()
        for line in file.read_bytes().splitlines() if file and file.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # a crash may have cut it short
                record = json.loads(line)
                self._recorded.add((record["sha256"], record["row"], record["problem"]))

    def add(self, problem: str, row: int, digest: str | None) -> None:
        """Records a row by its index and the digest of its source, and warns of the first few."""
        if problem not in self._named:
            self._named.add(problem)
            if len(self._named) <= MAX_WARNINGS:
                logger.warning("A bad row is skipped. %s", problem)
            if len(self._named) == MAX_WARNINGS + 1:
                listed = f", and listed in {self._file}" if self._file else ""
                logger.warning("Further bad rows are counted in data/bad_rows%s.", listed)
        if self._file and (digest, row, problem) not in self._recorded:
            self._recorded.add((digest, row, problem))
            with self._file.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"problem": problem, "row": row, "sha256": digest}) + "\n")

    def rows_of(self, digest: str) -> list[int]:
        """Returns the rows that were bad while their source had this digest."""
        return sorted(row for recorded, row, _ in self._recorded if recorded == digest)

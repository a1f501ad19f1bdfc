"""Tells the user of answers that got no reward, and stops a run whose reward mostly fails."""

import logging
from collections import Counter, deque
from collections.abc import Sequence

from galley.errors import InputError
from galley.rewards.results import RewardResult

logger = logging.getLogger(__name__)

# The failure rate of a smaller batch is taken together with the answers before it.
WINDOW_ANSWERS = 128


class FailureMonitor:
    def __init__(self, max_failure_rate: float, *, expects_rewards: bool = True) -> None:
        self._expects_rewards = expects_rewards
        self._limit, self._batches, self._answers = max_failure_rate, 0, 0
        # For each recent answer, its batch and row if its reward failed.
        self._recent: deque[tuple[int, str] | None] = deque()
        self._counts: Counter[str] = Counter()
        self._warned_at: Counter[str] = Counter()

    def record(self, batch: Sequence[tuple[str, RewardResult]]) -> None:
        """Takes the row and result of each answer that a reward was called on."""
        self._batches += 1
        self._answers += len(batch)
        self._recent.extend((self._batches, where) if r.failure else None for where, r in batch)
        while len(self._recent) > max(WINDOW_ANSWERS, len(batch)):
            self._recent.popleft()
        if failed := [(where, result) for where, result in batch if result.failure]:
            where, first = failed[0]
            culprit = "The agent" if first.agent_failed else "A reward"
            cause = f"{where}: {'' if first.agent_failed else 'the reward '}{first.failure}"
            self._stop_above_limit(culprit, cause)
            self._warn(f"{culprit} failed on", len(failed), cause)
        rows = [where for where, r in batch if r.is_left_out and not r.failure]
        if rows and self._expects_rewards:
            self._warn("Every reward returned None for", len(rows), rows[0])

    def _stop_above_limit(self, culprit: str, cause: str) -> None:
        failed = [group for group in self._recent if group]
        rate = len(failed) / len(self._recent)
        # One group alone may have a bad row, and the run would stop there on every resume.
        if rate > self._limit and (len(set(failed)) > 1 or not self._limit):
            raise InputError(
                f"{culprit} failed on {len(failed)} of the last {len(self._recent)} answers "
                f"({rate:.0%}), and reward.max_failure_rate is {self._limit:g}. The first in this "
                f"batch was at {cause}. Mend it, or raise the limit to train on the rest."
            )

    def _warn(self, problem: str, count: int, example: str) -> None:
        """Warns the first time, and again whenever the count has doubled."""
        self._counts[problem] += count
        if (total := self._counts[problem]) >= 2 * self._warned_at[problem]:
            self._warned_at[problem] = total
            logger.warning(
                "%s %d of %d answers so far (%.0f%%), as at %s.",
                problem,
                total,
                self._answers,
                100 * total / self._answers,
                example,
            )

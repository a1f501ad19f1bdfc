"""Decides how many groups may be in flight, and which a step may take, under a staleness bound."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Pacing:
    """Keeps the bound by starting no more groups than the next steps can train in time.

    A group that begins to draw under version v is due at version v + `max_staleness`.
    """

    groups_per_step: int
    max_staleness: int

    def in_flight(self, wanted: int, later_steps: int) -> int:
        """Returns how many groups should be in flight while a step waits for `wanted` of them."""
        return wanted + self.groups_per_step * min(self.max_staleness, max(later_steps, 0))

    def choose(
        self, started: Sequence[int], finished: Sequence[bool], wanted: int, version: int
    ) -> list[int] | None:
        """Returns the places of the groups to take now, or None if the step has to wait.

        `started` has the version under which each group began, oldest first. The oldest finished
        groups are taken, unless that would leave a later step more due groups than it trains.
        """
        chosen = [place for place, is_done in enumerate(finished) if is_done][:wanted]
        if len(chosen) < wanted:
            return None
        taken = set(chosen)
        left = (first for place, first in enumerate(started) if place not in taken)
        in_time = all(
            version + 1 + turn // self.groups_per_step <= first + self.max_staleness
            for turn, first in enumerate(left)
        )
        are_the_oldest = chosen[-1] == wanted - 1  # then waiting could not help
        return chosen if in_time or are_the_oldest else None

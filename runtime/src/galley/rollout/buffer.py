"""The RolloutBuffer, which keeps the training rows' groups in flight and hands finished ones on."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice

from galley.data.encoding import Prompt
from galley.data.stream import PromptStream
from galley.rewards.loading import TrainerState
from galley.rollout.episode import Rollout
from galley.rollout.groups import Group, GroupPlayer
from galley.rollout.pacing import Pacing
from galley.sampler.base import SamplingParams
from galley.seeds import derive_seed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BufferSettings:
    pacing: Pacing
    group_size: int
    params: SamplingParams
    seed: int
    steps: int
    """The run's length. Nothing is started for a step after it."""


@dataclass
class _InFlight:
    position: int
    """The row's position in the stream."""
    prompt: Prompt
    group: Group
    started_version: int
    """The policy version under which it was started."""
    version: int
    """The policy version from which it ages. None of its tokens is older."""


class RolloutBuffer:
    """At a staleness of 0, `take` waits for exactly the groups that `fill` has started."""

    def __init__(self, player: GroupPlayer, stream: PromptStream, settings: BufferSettings) -> None:
        self._player, self._stream, self._settings = player, stream, settings
        self._in_flight: list[_InFlight] = []
        self._has_warned = False

    def is_ready(self, wanted: int, version: int) -> bool:
        """Brings the groups' ages up to date, and returns True if `take` would return at once."""
        self._renew_queued_groups(version)
        return not self._overdue(version) and self._choose(wanted, version) is not None

    def fill(self, wanted: int, version: int, step: int) -> None:
        """Starts the groups that this step still lacks, and those that later steps can use."""
        self._renew_queued_groups(version)
        if overdue := self._overdue(version):
            self._warn_of_overdue_groups()
            for each in overdue:
                each.group.episodes.cancel()
            del self._in_flight[: len(overdue)]
        rows = {each.position: each.prompt for each in overdue}
        target = self._settings.pacing.in_flight(wanted, self._settings.steps - step)
        rows |= self._stream.lend(target - len(self._in_flight) - len(rows))
        self._start(rows, version, step)

    def take(self, wanted: int, version: int) -> Rollout:
        """Waits until so many groups may be trained under `version`, and removes them."""
        arrivals = self._player.pool.as_completed([each.group.episodes for each in self._in_flight])
        try:
            # An error is raised as it arrives, so that it does not wait for its group's turn.
            for arrival in islice(arrivals, wanted):
                arrival.result()
            while (places := self._choose(wanted, version)) is None:
                next(arrivals).result()
        except BaseException:
            # A call that raises uses up its rows too, or a retry would meet a bad one again.
            used = sorted(self._in_flight, key=lambda each: not each.group.has_failed)[:wanted]
            self.clear(settled={each.position for each in used})
            raise
        taken = [self._in_flight.pop(place) for place in reversed(places)][::-1]
        self._stream.settle(each.position for each in taken)
        return self._player.collect([each.group for each in taken], training=True)

    def clear(self, settled: Collection[int] = ()) -> None:
        """Cancels the groups in flight. The stream draws their rows again, but for `settled`."""
        for each in self._in_flight:
            each.group.episodes.cancel()
        self._stream.settle(settled)
        rows = {e.position: e.prompt for e in self._in_flight if e.position not in settled}
        self._stream.give_back(rows)
        self._in_flight = []

    def _start(self, rows: Mapping[int, Prompt], version: int, step: int) -> None:
        settings, stream = self._settings, self._stream
        # Rows that are sampled again do not move the stream on.
        again = [min(rows)] if rows and settings.pacing.max_staleness else []
        groups = self._player.start(
            list(rows.values()),
            settings.group_size,
            settings.params,
            derive_seed(settings.seed, "rollout", stream.position, *again),
            TrainerState(step - 1, settings.steps, stream.epochs),
        )
        self._in_flight += [
            _InFlight(position, prompt, group, started_version=version, version=version)
            for (position, prompt), group in zip(rows.items(), groups, strict=True)
        ]

    def _renew_queued_groups(self, version: int) -> None:
        """Stops groups from ageing before their first token, so that the long ones have more time.

        It does so for `max_staleness` versions at most, or a row could be put off without end.
        The sampler must have been paused since it last drew under an older version.
        """
        bound = self._settings.pacing.max_staleness
        for each in self._in_flight:
            if each.group.is_queued:
                each.version = min(version, each.started_version + bound)
        self._in_flight.sort(key=lambda each: each.version)

    def _choose(self, wanted: int, version: int) -> list[int] | None:
        started = [each.version for each in self._in_flight]
        finished = [each.group.episodes.done() for each in self._in_flight]
        return self._settings.pacing.choose(started, finished, wanted, version)

    def _overdue(self, version: int) -> list[_InFlight]:
        oldest = version - self._settings.pacing.max_staleness
        return [each for each in self._in_flight if each.version < oldest]

    def _warn_of_overdue_groups(self) -> None:
        if not self._has_warned:
            logger.warning(
                "Some groups grew older than rollout.max_staleness, so they are sampled again. "
                "An algorithm avoids that if it takes rollout.prompts_per_step groups a step."
            )
        self._has_warned = True

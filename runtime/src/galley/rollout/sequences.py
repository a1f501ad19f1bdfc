"""Joins an episode's turns into the linear sequences that are trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from galley.packing.batch import Routes
from galley.sampler.base import Trajectory


class Sequences:
    """A turn joins the sequence whose tokens its prompt extends, or else begins a new one."""

    def __init__(self) -> None:
        self._turns: list[list[Trajectory]] = []
        self.response_tokens = 0
        """Counts the sampled tokens, and what has been added to the context between turns."""

    def added_by(self, prompt: tuple[int, ...]) -> int:
        """Returns how far a prompt has grown beyond its sequence, or else beyond the longest one.

        So a program that comes back from a sub-agent is not charged for its context again.
        """
        own = self._extended_by(prompt)
        lengths = [_length(turns[-1]) for turns in ([own] if own else self._turns)]
        return max(len(prompt) - max(lengths, default=len(prompt)), 0)

    def add(self, turn: Trajectory) -> None:
        self.response_tokens += self.added_by(turn.prompt) + len(turn.response)
        turns = self._extended_by(turn.prompt)
        others = (others for others in self._turns if others is not turns)
        self._turns = [*others, [*map(without_routes, turns), turn]]  # the last has them all

    def routes_before(self, prompt: tuple[int, ...]) -> Routes | None:
        """Returns the routes of the sequence that a prompt extends, if it has any."""
        turns = self._extended_by(prompt)
        return turns[-1].routes if turns else None

    def samples(self) -> list[Trajectory]:
        """Returns the sequences in the order of their ends, so the last turn is in the last."""
        return [_joined(turns) if len(turns) > 1 else turns[0] for turns in self._turns]

    def _extended_by(self, prompt: tuple[int, ...]) -> list[Trajectory]:
        extended = (turns for turns in self._turns if _extends(prompt, turns[-1]))
        return max(extended, key=lambda turns: _length(turns[-1]), default=[])


def without_routes(turn: Trajectory) -> Trajectory:
    return turn if turn.routes is None else replace(turn, routes=None)


def _length(turn: Trajectory) -> int:
    return len(turn.prompt) + len(turn.response)


def _extends(prompt: tuple[int, ...], turn: Trajectory) -> bool:
    start, end = len(turn.prompt), _length(turn)
    return list(prompt[start:end]) == turn.response.tolist() and prompt[:start] == turn.prompt


def _joined(turns: Sequence[Trajectory]) -> Trajectory:
    """Returns one sample, in which only the tokens that were sampled are scored."""
    first, last = turns[0], turns[-1]
    response = np.array([*last.prompt[len(first.prompt) :], *last.response], dtype=np.int64)

    def spread(field: str, filler: Any) -> NDArray[Any]:
        values = np.full(len(response), filler, dtype=getattr(last, field).dtype)
        for turn in turns:
            start = len(turn.prompt) - len(first.prompt)
            values[start : start + len(turn.response)] = getattr(turn, field)
        return values

    return Trajectory(
        prompt=first.prompt,
        response=response,
        loss_mask=spread("loss_mask", False),
        support=None if last.support is None else spread("support", 0),
        routes=last.routes,
        log_probs=spread("log_probs", 0),
        stop_reason=last.stop_reason,
        policy_versions=spread("policy_versions", last.policy_versions[-1]),
    )

"""An endless, repeatable order of training rows."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from galley.data.encoding import Prompt
from galley.data.prompts import PromptSet, permutation
from galley.errors import InputError

MOST_DROPPED_IN_A_ROW = 20_000


class _Part:
    def __init__(self, prompts: PromptSet, seed: int) -> None:
        self.prompts, self._seed = prompts, seed
        self._order, self._order_epoch = np.arange(len(prompts)), -1
        self.drawn = self.dropped_in_a_row = 0

    def draw(self) -> Prompt:
        epoch, offset = divmod(self.drawn, len(self.prompts))
        if self.prompts.recipe.data.shuffle and epoch != self._order_epoch:
            self._order = permutation(len(self.prompts), self._seed, "epoch", epoch)
            self._order_epoch = epoch
        self.drawn += 1
        return self.prompts[self._order[offset]]


class PromptStream:
    """The parts of a mixture take turns in proportion to their weights, each in its own passes."""

    def __init__(self, parts: Sequence[PromptSet], seed: int) -> None:
        self._seed = seed
        self._parts = [_Part(part, seed + index) for index, part in enumerate(parts)]
        self.dropped = 0

    def from_the_start(self) -> Self:
        return type(self)([part.prompts for part in self._parts], self._seed)

    @property
    def position(self) -> int:
        """Rows read so far: all that a checkpoint needs."""
        return sum(part.drawn for part in self._parts)

    def skip(self, rows: int) -> None:
        for _ in range(rows):
            self._next_part().drawn += 1

    @property
    def epochs(self) -> float:
        return self.position / sum(len(part.prompts) for part in self._parts)

    def take(self, count: int) -> list[Prompt]:
        prompts: list[Prompt] = []
        while len(prompts) < count:
            part = self._next_part()
            if part.prompts.fits(prompt := part.draw()):
                prompts.append(prompt)
                part.dropped_in_a_row = 0
                continue
            self.dropped += 1
            part.dropped_in_a_row += 1
            # Twice the rows hold a whole pass, wherever they begin.
            if part.dropped_in_a_row >= min(2 * len(part.prompts), MOST_DROPPED_IN_A_ROW):
                raise InputError(
                    f"{part.dropped_in_a_row} rows of {part.prompts.source.source} in a row are "
                    f"longer than {part.prompts.limits}."
                )
        return prompts

    def _next_part(self) -> _Part:
        return min(self._parts, key=lambda part: (part.drawn + 0.5) / part.prompts.source.weight)

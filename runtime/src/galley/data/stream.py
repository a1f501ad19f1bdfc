"""Draws training rows in an endless, repeatable order."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from galley.data.bad_rows import check_bad_share
from galley.data.encoding import Prompt
from galley.data.prompts import PromptSet, permutation
from galley.errors import InputError

MAX_SKIPPED_IN_A_ROW = 20_000


class _Part:
    def __init__(self, prompts: PromptSet, seed: int) -> None:
        self.prompts, self._seed = prompts, seed
        self._order, self._order_epoch = prompts.indices, -1
        self.drawn = self.skipped_in_a_row = 0

    def draw(self) -> int:
        """Returns the index of the next row in its source."""
        epoch, offset = divmod(self.drawn, len(self.prompts))
        if self.prompts.recipe.data.shuffle and epoch != self._order_epoch:
            positions = permutation(len(self.prompts), self._seed, "epoch", epoch)
            self._order, self._order_epoch = self.prompts.indices[positions], epoch
        self.drawn += 1
        return int(self._order[offset])


class PromptStream:
    """The parts of a mixture take turns in proportion to their weights, each in its own passes."""

    def __init__(self, parts: Sequence[PromptSet], seed: int) -> None:
        self._parts = [_Part(part, seed + index) for index, part in enumerate(parts)]
        self._rows = sum(map(len, parts))
        self.dropped = self.bad = 0
        self._lent: set[int] = set()
        self._ready: dict[int, Prompt] = {}  # drawn, and next to be lent

    @property
    def position(self) -> int:
        """The number of rows drawn so far, from which a resume finds its place."""
        return sum(part.drawn for part in self._parts)

    @property
    def in_flight(self) -> tuple[int, ...]:
        """The positions of the rows that have been drawn, but not yet handed to an algorithm."""
        return tuple(sorted({*self._lent, *self._ready}))

    def seek(self, position: int, in_flight: Collection[int] = ()) -> None:
        """Moves forwards or back to a position. The rows at `in_flight` will be drawn first."""
        for part in self._parts:
            part.drawn = part.skipped_in_a_row = 0
        self._lent, self._ready, again = set(), {}, set(in_flight)
        for place in range(position):
            part = self._next_part()
            if place in again:
                self._ready[place] = part.prompts.encode(part.draw())
            else:
                part.drawn += 1

    @property
    def epochs(self) -> float:
        return self.position / max(self._rows, 1)  # an evaluation may have no training rows

    @property
    def metrics(self) -> dict[str, float]:
        return {
            "data/epochs": (self.position - len(self.in_flight)) / self._rows,
            "data/dropped_rows": self.dropped,
            "data/bad_rows": self.bad,
        }

    def take(self, count: int) -> list[Prompt]:
        """Returns the next rows to train on, past any that are bad, too long or held out."""
        prompts = self.lend(count)
        self.settle(prompts)
        return list(prompts.values())

    def lend(self, count: int) -> dict[int, Prompt]:
        """Returns the next rows by their positions. They count as in flight until `settle`."""
        self._draw_up_to(count)
        positions = sorted(self._ready)[: max(count, 0)]
        self._lent.update(positions)
        return {position: self._ready.pop(position) for position in positions}

    def settle(self, positions: Iterable[int]) -> None:
        """Marks lent rows as used, so that a resumed run does not draw them again."""
        self._lent.difference_update(positions)

    def give_back(self, prompts: Mapping[int, Prompt]) -> None:
        """Takes lent rows back, to draw them again before any other."""
        self.settle(prompts)
        self._ready |= prompts

    def _draw_up_to(self, count: int) -> None:
        while len(self._ready) < count:
            part = self._next_part()
            if prompt := self._usable(part.prompts, part.draw()):
                self._ready[self.position - 1] = prompt
                part.skipped_in_a_row = 0
                continue
            part.skipped_in_a_row += 1
            # Twice the rows hold a whole pass, wherever they begin.
            if part.skipped_in_a_row >= min(2 * len(part.prompts), MAX_SKIPPED_IN_A_ROW):
                raise InputError(
                    f"{part.skipped_in_a_row} rows of {part.prompts.source.name} in a row are "
                    f"longer than {part.prompts.limits}, or bad, or in the holdout."
                )

    def _usable(self, part: PromptSet, index: int) -> Prompt | None:
        try:
            prompt = part.encode(index)
        except InputError as error:
            self.bad += 1
            part.bad_rows.add(str(error), index, part.rows.digest)
            if not part.is_read_whole:  # else the start has judged its exact share
                limit = part.recipe.data.max_bad_fraction
                check_bad_share(self.bad, self.position, limit, str(error), whole=False)
            return None
        if not part.fits(prompt):
            self.dropped += 1
            return None
        return None if part.withholds(prompt) else prompt

    def _next_part(self) -> _Part:
        return min(self._parts, key=lambda part: (part.drawn + 0.5) / part.prompts.source.weight)

"""Scores responses with a recipe's reward."""

import logging
from collections.abc import Iterable, Iterator

from galley.data.encoding import Prompt
from galley.errors import InputError
from galley.recipe.reward import Reward
from galley.rewards.pool import RewardPool
from galley.rewards.text import reference_answer, reference_letter
from galley.rewards.worker import Item, Score

logger = logging.getLogger(__name__)

REFERENCE_READERS = {
    "math_answer": reference_answer,
    "exact_match": reference_answer,
    "multiple_choice": reference_letter,
}


class Scorer:
    def __init__(self, settings: Reward) -> None:
        self._settings = settings
        self._pool: RewardPool | None = None
        self._has_worked = self._has_warned = False

    def start(self) -> None:
        """Loads the functions, so that a fault in one shows before any model is loaded."""
        self._pool = RewardPool(self._settings)

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def check(self, prompt: Prompt) -> None:
        """Refuses a row that a built-in reward could not score."""
        for term in () if prompt.samples else self._settings.terms:
            try:
                if read := REFERENCE_READERS.get(term.function):
                    read(prompt.row)
            except InputError as error:
                raise InputError(f"{prompt.where}: {error}") from None

    def score(self, answers: Iterable[tuple[Prompt, str, bool]]) -> list[Score]:
        """Of each prompt, response, and whether the response ended by itself, as they come."""
        places: list[str] = []

        def items() -> Iterator[Item]:
            for index, (prompt, response, stopped) in enumerate(answers):
                self.check(prompt)
                places.append(prompt.where)
                thinks = prompt.opens_thinking or "<think>" in response
                still_thinking = thinks and "</think>" not in response
                if not still_thinking and (stopped or not self._settings.require_stop):
                    yield index, response, prompt.row

        assert self._pool is not None
        scores = self._pool.score(items())
        self._judge_failures([(places[i], score) for i, score in sorted(scores.items())])
        unscored = Score(self._settings.failure_score)
        return [scores.get(index, unscored) for index in range(len(places))]

    def _judge_failures(self, scores: list[tuple[str, Score]]) -> None:
        for where, score in scores:
            if score.refusal:
                raise InputError(
                    f"{where}: the reward {score.refusal}, not a finite number or a dict of them."
                )
        failures = [
            f"{where}: the reward {score.failure}" for where, score in scores if score.failure
        ]
        # Calls that all concern one row say nothing about the function, if it has worked before.
        one_row = len({where for where, _ in scores}) == 1
        if failures and len(failures) == len(scores) and not (one_row and self._has_worked):
            raise InputError(f"Every call of the reward failed. {failures[0]}.")
        self._has_worked = self._has_worked or bool(scores)
        if failures and not self._has_warned:
            self._has_warned = True
            logger.warning("%s. The metrics count such calls.", failures[0])

"""Scores responses with a recipe's reward."""

import math
from numbers import Real

import numpy as np

from galley import rewards
from galley.data.prompts import Prompt
from galley.errors import InputError
from galley.recipe.schema import Reward
from galley.rewards.loading import load_reward
from galley.rewards.text import reference_answer


class Scorer:
    def __init__(self, settings: Reward) -> None:
        self._settings = settings
        self._function = load_reward(settings.function)

    def check(self, prompt: Prompt) -> None:
        """Refuses a row that a built-in reward could not score."""
        if self._settings.function in rewards.__all__:
            try:
                reference_answer(prompt.row)
            except InputError as error:
                raise InputError(f"{prompt.where}: {error}") from None

    def score(self, prompt: Prompt, response: str, finished: bool) -> float:
        if self._settings.require_stop and not finished:
            return 0.0
        if "</think>" not in response and (prompt.opens_thinking or "<think>" in response):
            return 0.0
        culprit = f"{prompt.where}: the reward {self._settings.function}"
        try:
            score = self._function(response, prompt.row)
        except Exception as error:
            raise InputError(f"{culprit} raised {type(error).__name__}: {error}") from error
        if not isinstance(score, Real | np.bool_) or not math.isfinite(score):
            raise InputError(f"{culprit} returned {score!r:.80}, not a finite number.")
        return float(score)

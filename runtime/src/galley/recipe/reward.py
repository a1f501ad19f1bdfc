"""Defines the `reward` section of a recipe."""

from typing import Self

from pydantic import JsonValue, PositiveFloat, PositiveInt, model_validator

from galley.recipe.hub_names import PYTHON_PREFIX
from galley.recipe.section import Fraction, Section, Text

DEFAULT_FUNCTION = "math_answer"


class RewardTerm(Section):
    function: Text
    """Names a function as `reward.function` does."""
    weight: float = 1.0
    """The weight of this reward in the sum. At 0 it is only logged."""
    arguments: dict[str, JsonValue] = {}
    """Keyword arguments of the function."""

    @property
    def label(self) -> str:
        return self.function.rpartition(":")[2]

    @property
    def is_built_in(self) -> bool:
        return ":" not in self.function

    @property
    def is_from_python(self) -> bool:
        return self.function.startswith(PYTHON_PREFIX)


class SetReward(RewardTerm):
    extra: list[RewardTerm] = []
    """Further rewards, as in `reward.extra`."""

    @model_validator(mode="after")
    def _labels_differ(self) -> Self:
        _refuse_equal_labels([self, *self.extra])
        return self


class Reward(Section):
    function: Text | None = DEFAULT_FUNCTION
    """A built-in name, or `file.py:name`: a function of `(response, row)`, verl's or TRL's.
    `python:name` is a function that a program passes as `reward=`. `null`, the default with
    `agent.environment`, is its `get_reward`, or `math_answer` if it has none. Under
    `distill`, `null` is no reward."""
    weight: float = 1.0
    """The weight of `function` in the sum of rewards."""
    arguments: dict[str, JsonValue] = {}
    """Keyword arguments of the function."""
    extra: list[RewardTerm] = []
    """Further rewards, which are added by their weights. Accuracy follows `function` alone."""
    failure_score: float = 0.0
    """An unfinished answer gets this reward, or the run's lowest reward if that is lower."""
    max_failure_rate: Fraction = 0.5
    """The run stops when a reward raises, crashes or times out on a larger share of answers."""
    timeout_seconds: PositiveFloat = 30.0
    """A call that takes longer is stopped, and counts as a failure."""
    workers: PositiveInt | None = None
    """The number of reward processes. By default it is half the cores, from 2 to 8."""
    require_stop: bool = False
    """An answer or an episode that a limit cut off is not scored, and counts as unfinished."""

    @property
    def terms(self) -> list[RewardTerm]:
        function = self.function or DEFAULT_FUNCTION
        first = RewardTerm(function=function, weight=self.weight, arguments=self.arguments)
        return [first, *self.extra]

    @model_validator(mode="after")
    def _labels_differ(self) -> Self:
        _refuse_equal_labels(self.terms)
        return self


def _refuse_equal_labels(terms: list[RewardTerm]) -> None:
    labels = [term.label for term in terms]
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(f"two rewards are named '{twice[0]}', so their metrics would collide")

"""The `reward` section of a recipe."""

from typing import Self

from pydantic import JsonValue, PositiveFloat, PositiveInt, model_validator

from galley.recipe.section import Section, Text


class RewardTerm(Section):
    function: Text
    """As `reward.function`."""
    weight: float = 1.0
    """0 only logs it."""
    arguments: dict[str, JsonValue] = {}
    """Keyword arguments of the function."""

    @property
    def label(self) -> str:
        return self.function.rpartition(":")[2]


class Reward(Section):
    function: Text = "math_answer"
    """A built-in name, or `file.py:name` with `(response: str, row: Mapping) -> float`."""
    weight: float = 1.0
    """Of `function` in the sum."""
    arguments: dict[str, JsonValue] = {}
    """Keyword arguments of the function."""
    extra: list[RewardTerm] = []
    """More rewards, added by weight. Accuracy follows `function` alone."""
    failure_score: float = 0.0
    """Of an answer that cannot be scored. Set it to the lowest reward, so that none gains by it."""
    timeout_seconds: PositiveFloat = 30.0
    """A call that takes longer is stopped and counted, and gets `failure_score`."""
    workers: PositiveInt | None = None
    """Scoring processes; by default half the cores, and at most 8."""
    require_stop: bool = False
    """An answer cut off at `rollout.max_new_tokens` gets `failure_score`."""

    @property
    def terms(self) -> list[RewardTerm]:
        first = RewardTerm(function=self.function, weight=self.weight, arguments=self.arguments)
        return [first, *self.extra]

    @model_validator(mode="after")
    def _labels_differ(self) -> Self:
        labels = [term.label for term in self.terms]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"two rewards are named '{twice[0]}', so their metrics would collide")
        return self

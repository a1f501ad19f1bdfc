"""Holds the scorer of training, and one for each other reward that a validation set has."""

from collections.abc import Callable, Iterator

from galley.data.encoding import Prompt
from galley.recipe import Recipe
from galley.recipe.reward import Reward
from galley.rewards.scorer import Scorer


class Scorers:
    def __init__(self, recipe: Recipe, make: Callable[[Reward], Scorer]) -> None:
        """Makes a scorer for each distinct reward, since each has processes of its own."""
        rewards = recipe.rewards
        self._all = list(map(make, rewards))
        self.training = self._all[0]
        self._of_sets = {
            name: self._all[rewards.index(each.reward)]
            for name, each in recipe.for_validation.items()
        }

    def __iter__(self) -> Iterator[Scorer]:
        return iter(self._all)

    def of_set(self, name: str | None) -> Scorer:
        """Returns the scorer of a named validation set, or for None that of all other rows."""
        return self.training if name is None else self._of_sets[name]

    def check(self, prompt: Prompt) -> None:
        """Raises InputError for a row that its own reward cannot use."""
        self.of_set(prompt.set_name).check(prompt)

    def close(self) -> None:
        for scorer in self._all:
            scorer.close()

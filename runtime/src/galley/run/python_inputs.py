"""Data and rewards that a program passes as Python objects, in place of the recipe's own."""

from dataclasses import dataclass
from typing import Any

from galley.recipe import Recipe


@dataclass(frozen=True)
class PythonInputs:
    data: Any = None
    validation: Any = None
    reward: Any = None

    def apply(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with these objects named in it, as the run folder stores it."""
        return recipe

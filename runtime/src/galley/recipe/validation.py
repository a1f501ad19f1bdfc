"""Defines the `validation` section of a recipe."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from galley.recipe.section import Section

SAMPLING_KEYS = ("samples", "temperature", "top_k", "top_p", "max_new_tokens")


class Validation(Section):
    every: PositiveInt = 10
    """Steps between validations. There is always one before the first step and after the last."""
    rows: PositiveInt = 200
    """Validation uses at most this many rows of each set. `holdout` takes at most a tenth of a
    file."""
    samples: PositiveInt = 1
    """The number of answers to each prompt, which is the k of avg@k and the largest of pass@k."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. By default, one sample is greedy, and several take `rollout.temperature`."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. `rollout.top_k` does not apply."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that hold this much probability. `rollout.top_p` does not
    apply."""
    max_new_tokens: PositiveInt | None = None
    """The longest answer, or turn of an agent. By default it is `rollout.max_new_tokens`."""

"""Defines the `logging` section of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, NonNegativeInt, Tag

from galley.recipe.section import Section, Text


def _kind_of_count(value: Any) -> str:
    return "[all]" if isinstance(value, str) else "[number]"


class Logging(Section):
    samples: Annotated[
        Annotated[NonNegativeInt, Tag("[number]")] | Annotated[Literal["all"], Tag("[all]")],
        Discriminator(_kind_of_count),
    ] = 8
    """This many answers of each step and each validation set are written to `samples.jsonl`,
    rounded up to whole groups. `all` writes every answer."""
    tensorboard: bool = False
    """Write event files to `tensorboard/` in the run folder."""
    wandb_project: Text | None = None
    """Log to this Weights & Biases project."""

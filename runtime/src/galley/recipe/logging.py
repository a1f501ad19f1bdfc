"""Defines the `logging` section of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, NonNegativeInt, Tag, model_validator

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
    wandb_name: Text | None = None
    """The run's name in Weights & Biases. By default it is the run folder's."""
    wandb_group: Text | None = None
    """The group of runs that it belongs to in Weights & Biases."""
    wandb_tags: list[Annotated[Text, Field(max_length=64)]] = []
    """The run's tags in Weights & Biases, each of up to 64 characters."""

    @model_validator(mode="after")
    def _wandb_keys_have_a_project(self) -> Self:
        if not self.wandb_project:
            keys = ("wandb_name", "wandb_group", "wandb_tags")
            self.refuse_changed(*keys, because="without logging.wandb_project")
        return self

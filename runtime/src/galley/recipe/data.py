"""The `data` section of a recipe."""

from typing import Annotated, Any, Self

from pydantic import (
    Discriminator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from galley.recipe.columns import Columns
from galley.recipe.hub_names import hub_dataset_names
from galley.recipe.section import Section, Text

HOLDOUT = "holdout"


class Source(Section):
    source: Text
    """In a mixture: a file, a Hub dataset or a built-in task."""
    weight: PositiveFloat = 1.0
    """Its share of the rows drawn, whatever its size."""
    columns: Columns = Columns()
    """As `data.columns`, for this source."""


def _kind_of_data(value: Any) -> str:
    return "[mixture]" if isinstance(value, list) else "[one]"


def _kind_of_revision(value: Any) -> str:
    return "[by name]" if isinstance(value, dict) else "[one]"


class Data(Section):
    train: Annotated[
        Annotated[Text, Tag("[one]")]
        | Annotated[list[Source], Field(min_length=1), Tag("[mixture]")],
        Discriminator(_kind_of_data),
    ]
    """A file, a Hub dataset (`owner/name[:config][@split]`), a built-in task, or a list to mix."""
    revision: Annotated[
        Annotated[Text | None, Tag("[one]")] | Annotated[dict[Text, Text], Tag("[by name]")],
        Discriminator(_kind_of_revision),
    ] = None
    """As `model.revision`, for the Hub dataset in `train`; or `{owner/name: revision}` for any."""
    columns: Columns = Columns()
    """Which fields to read, where the layout is not a usual one."""
    validation: Text | None = HOLDOUT
    """As `train`; or `holdout`, for rows kept out of training; or `null`."""
    system_prompt: Text | None = None
    """Put before every prompt that has no system message."""
    chat_template: Text | None = None
    """A Jinja file to use in place of the model's chat template. Exports take it along."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Arguments of the model's chat template, such as `enable_thinking: false`."""
    max_prompt_tokens: PositiveInt = 1024
    """Longer prompts are reported and left out."""
    shuffle: bool = True
    """A new order on each pass over the data, or the file's order."""

    @property
    def sources(self) -> list[Source]:
        parts = [Source(source=self.train)] if isinstance(self.train, str) else self.train
        shared = {"columns": self.columns}
        return [
            part.model_copy(update=shared) if part.columns == Columns() else part for part in parts
        ]

    @property
    def revisions(self) -> dict[str, str | None]:
        """Maps each Hub dataset of training and validation to the revision asked for, if any."""
        trained = hub_dataset_names(part.source for part in self.sources)
        asked = self.revision
        by_name = asked if isinstance(asked, dict) else dict.fromkeys(trained, asked)
        return {name: by_name.get(name) for name in hub_dataset_names([*trained, self.validation])}

    @model_validator(mode="after")
    def _revisions_are_of_hub_datasets(self) -> Self:
        if not self.revision:
            return self
        names = list(self.revisions)
        if not names:
            raise ValueError("'revision' has no effect on files and built-in tasks")
        if isinstance(self.revision, dict):
            if unread := [name for name in self.revision if name not in names]:
                raise ValueError(
                    f"'revision' has no effect on {unread[0]}: the recipe's Hub datasets are "
                    f"{', '.join(names)}"
                )
        elif (count := len(hub_dataset_names(part.source for part in self.sources))) != 1:
            raise ValueError(
                f"'train' names {count} Hub datasets, so 'revision' must say which one it is of: "
                f"write {{{names[0]}: {self.revision}}}"
            )
        return self

"""Defines the `data` section of a recipe."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Self

from pydantic import (
    Discriminator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from galley.errors import InputError
from galley.recipe.columns import Columns
from galley.recipe.hub_names import (
    HOLDOUT,
    PYTHON_PREFIX,
    PYTHON_TABLES,
    TASK_NAMES,
    hub_dataset_names,
    parse_hub_dataset,
)
from galley.recipe.reward import SetReward
from galley.recipe.section import Fraction, Section, Text


def _kind_of_data(value: Any) -> str:
    if not isinstance(value, list):
        return "[one]"
    return "[mixture]" if any(isinstance(item, dict | Source) for item in value) else "[list]"


def _kind_of_validation(value: Any) -> str:
    return "[named]" if isinstance(value, dict) else _kind_of_data(value)


def _kind_of_source(value: Any) -> str:
    return "[list]" if isinstance(value, list) else "[one]"


def _kind_of_revision(value: Any) -> str:
    return "[by name]" if isinstance(value, dict) else "[one]"


NameList = Annotated[list[Text], Field(min_length=1), Tag("[list]")]
Names = Annotated[Annotated[Text, Tag("[one]")] | NameList, Discriminator(_kind_of_source)]


class Source(Section):
    source: Names
    """In a mixture: a file, a folder, a glob, a Hub dataset, a built-in task or a list of them."""
    weight: PositiveFloat = 1.0
    """The source's share of the rows that are drawn, whatever its size."""
    columns: Columns = Columns()
    """Works as `data.columns` does, for this source alone."""

    @property
    def names(self) -> list[str]:
        return [self.source] if isinstance(self.source, str) else self.source

    @property
    def name(self) -> str:
        return ", ".join(self.names)

    @property
    def is_task(self) -> bool:
        return self.name in TASK_NAMES


class ValidationSet(Section):
    source: Names
    """A file, a folder, a glob, a Hub dataset, a built-in task, a list of them, or `holdout`."""
    columns: Columns = Columns()
    """Works as `data.columns` does, for this set alone."""
    reward: SetReward | None = None
    """The set's own reward: a function's name, or `{function, weight, arguments, extra}`."""
    samples: PositiveInt | None = None
    """Takes the place of `validation.samples` for this set."""
    rows: PositiveInt | None = None
    """Takes the place of `validation.rows` for this set."""

    @model_validator(mode="after")
    def _holdout_is_like_training(self) -> Self:
        if self.source == HOLDOUT:
            because = "on a holdout, whose rows are read and scored as the training rows are"
            self.refuse_changed("columns", "reward", because=because)
        return self


def spelt_out(validation: Any) -> Any:
    """Expands the short forms in named sets: `name: FILE`, and `reward: FUNCTION`."""
    if not isinstance(validation, dict):
        return validation
    sets = {
        str(name): {"source": keys} if isinstance(keys, str | list) else keys  # a year is a name
        for name, keys in validation.items()
    }
    for name, keys in sets.items():
        if isinstance(keys, dict) and isinstance(keys.get("reward"), str):
            sets[name] = keys | {"reward": {"function": keys["reward"]}}
    return sets


Mixture = Annotated[list[Source], Tag("[mixture]")]
NamedSets = Annotated[dict[str, ValidationSet], Tag("[named]")]


class Data(Section):
    train: Annotated[
        Annotated[Text, Tag("[one]")] | NameList | Mixture, Discriminator(_kind_of_data)
    ]
    """A file, a folder, a glob, a Hub dataset (`owner/name[:config][@split]`) or a built-in task;
    a list of them, read as one table; or a list of `{source, weight}` to mix. `python:data`
    stands for the rows that a program passes as `data=`."""
    revision: Annotated[
        Annotated[Text | None, Tag("[one]")] | Annotated[dict[Text, Text], Tag("[by name]")],
        Discriminator(_kind_of_revision),
    ] = None
    """A branch, tag or commit of the Hub dataset in `train`, or `{owner/name: revision}`."""
    columns: Columns = Columns()
    """Names the fields to read, for rows that do not have a usual layout."""
    validation: Annotated[
        Annotated[Text | None, Tag("[one]")] | NameList | Mixture | NamedSets,
        Discriminator(_kind_of_validation),
    ] = HOLDOUT
    """Takes what `train` takes, or `{NAME: set, ...}` for [named sets](evaluation.md#named-sets).
    `holdout` keeps some training rows out, and `null` turns validation off."""
    system_prompt: Text | None = None
    """This text goes before every prompt that has no system message."""
    chat_template: Text | None = None
    """A Jinja file to use in place of the model's chat template. Exports take it along."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Arguments of the model's chat template, such as `enable_thinking: false`."""
    max_prompt_tokens: PositiveInt = 1024
    """Longer prompts are reported and left out."""
    max_bad_fraction: Fraction = 0.01
    """Rows that cannot be used are named and skipped. Above this share of them the run stops."""
    shuffle: bool = True
    """Shuffles the rows on each pass over the data. `false` keeps the file's order."""

    @property
    def sources(self) -> list[Source]:
        """The parts of the training mixture. Data that is no mixture is one part."""
        return self._parts(self.train)

    @property
    def validation_sources(self) -> list[Source]:
        """The parts of the validation data. A holdout has none of its own."""
        names: list[str | None] = [*self.named_sets] or [None]
        return [source for name in names for source in self.sources_of_set(name)]

    def sources_of_set(self, name: str | None) -> list[Source]:
        """Returns a validation set's sources, or none for a holdout. An unnamed set is None."""
        if isinstance(value := self.validation, dict):
            keys = value[str(name)]
            own = Source(source=keys.source, columns=keys.columns)
            return [] if keys.source == HOLDOUT else self._parts([own])
        return [] if value is None or value == HOLDOUT else self._parts(value)

    @property
    def named_sets(self) -> dict[str, ValidationSet]:
        return self.validation if isinstance(self.validation, dict) else {}

    @property
    def has_holdout(self) -> bool:
        return HOLDOUT in (self.validation, *(keys.source for keys in self.named_sets.values()))

    @property
    def local_paths(self) -> list[tuple[str, str]]:
        """The files, folders and globs that hold rows, as pairs of a recipe key and a path."""
        keys = {"data.train": self.sources, "data.validation": self.validation_sources}
        return [
            (key, name)
            for key, parts in keys.items()
            for part in parts
            for name in part.names
            if name not in (*TASK_NAMES, *PYTHON_TABLES) and not parse_hub_dataset(name)
        ]

    def require_python_tables(
        self, passed: Collection[str] = (), *, with_training: bool = True
    ) -> None:
        """Raises InputError if the recipe takes rows from Python that were not `passed`."""
        trained = self.sources if with_training else []
        for key, parts in (("train", trained), ("validation", self.validation_sources)):
            for name in (name for part in parts for name in part.names):
                if name in PYTHON_TABLES and name not in passed:
                    raise InputError(
                        f"data.{key} names the rows that a program passes as "
                        f"{name.removeprefix(PYTHON_PREFIX)}=, and a run folder does not store "
                        f"them. Run that program, or set data.{key} to a file or a Hub dataset."
                    )

    def _parts(self, value: str | list[str] | list[Source]) -> list[Source]:
        mixed = [item for item in value if isinstance(item, Source)]
        parts = mixed or [Source.model_validate({"source": value})]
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
        names = hub_dataset_names(part.source for part in self.sources + self.validation_sources)
        return {name: by_name.get(name) for name in names}

    @field_validator("train", "validation", mode="before")
    @classmethod
    def _list_is_of_one_kind(cls, value: Any) -> Any:
        if _kind_of_data(value) == "[mixture]" and any(isinstance(item, str) for item in value):
            raise ValueError(
                "a list holds either names, which make one table, or {source: ...} entries, "
                "which are mixed by weight, but not both"
            )
        return value

    @field_validator("validation", mode="before")
    @classmethod
    def _read_named_sets(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        sets = {name: keys for name, keys in spelt_out(value).items() if keys is not None}
        for name in sets:
            if name in {*ValidationSet.model_fields, *Source.model_fields}:
                raise ValueError(
                    f"'{name}' is a key of a set, so it cannot name one. Give the set a name, as "
                    f"in {{aime: {{{name}: ...}}}}"
                )
            if not re.fullmatch(r"[\w-]+", name):
                raise ValueError(
                    f"{name!r} cannot name a set. A name has only letters, digits, _ and -"
                )
        if not sets:
            raise ValueError("no set is left. To turn validation off, write data.validation=null")
        return sets

    @model_validator(mode="after")
    def _has_one_holdout(self) -> Self:
        if sum(keys.source == HOLDOUT for keys in self.named_sets.values()) > 1:
            raise ValueError("only one set of 'validation' can be the holdout")
        return self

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

"""Defines a recipe's `model` and `lora` sections, which say what is trained."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from galley.recipe.hub_names import is_hub_model
from galley.recipe.section import Section, Text

DEFAULT_ALPHA = 32.0


def parse_count(value: Any) -> Any:
    """Converts a count such as 200K, 135M or 1.5B to an integer."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*)([KMB]?)", value.upper())):
        return round(float(match[1]) * 1000 ** ["", "K", "M", "B"].index(match[2]))
    return value


class Trim(Section):
    layers: PositiveInt | None = None
    """Keep this many layers."""
    params: Annotated[PositiveInt, BeforeValidator(parse_count)] | None = None
    """Shrink to this many parameters, within 10%: `200K`, `135M`, `1B`."""
    weights: Literal["random", "cut"] = "random"
    """`random` downloads nothing; `cut` takes the leading part of each real tensor."""

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if self.layers is None and self.params is None:
            raise ValueError("give 'layers', 'params' or both")
        return self


class Model(Section):
    path: Text
    """A Hub id or a folder. The family follows from its config."""
    revision: Text | None = None
    """A branch, tag or commit of a Hub model; by default `main`. A run keeps its first commit."""
    trim: Trim | None = None
    """Train a smaller model of the same architecture. Setting `path` drops an inherited one."""
    router_aux_loss_coef: NonNegativeFloat = 0.0
    """Weight of a mixture of experts' load-balancing loss. The checkpoint's own is not used."""

    @model_validator(mode="after")
    def _revision_is_of_a_hub_model(self) -> Self:
        if self.revision and not is_hub_model(self.path):
            raise ValueError(f"'revision' has no effect on the local folder {self.path}")
        return self

    def describe(self) -> str:
        name = f"{self.path} at {self.revision}" if self.revision else self.path
        return f"{name} (trimmed, {self.trim.weights} weights)" if self.trim else name


class Lora(Section):
    rank: PositiveInt | None = None
    """Trains a LoRA adapter of this rank on frozen weights. `null` trains all the weights."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by `alpha` / `rank`. By default it is 32."""
    targets: Annotated[list[Text], Field(min_length=1)] | Literal["all-linear"] | None = None
    """The ends of module names, as in PEFT. By default all linear layers but routers and head."""
    path: Text | None = None
    """A folder with a PEFT adapter to start from. It sets the three other keys."""

    @field_validator("rank", mode="before")
    @classmethod
    def _rank_is_not_zero(cls, rank: Any) -> Any:
        if rank == 0:
            raise ValueError("to train all the weights, set it to null")
        return rank

    @field_validator("targets", mode="wrap")
    @classmethod
    def _targets_are_names(cls, targets: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(targets)
        except ValidationError:  # its message would name each member of the union
            raise ValueError(
                f"give all-linear or a list such as [q_proj, v_proj], not {targets!r}"
            ) from None

    @property
    def is_set(self) -> bool:
        return bool(self.rank or self.path)

    @model_validator(mode="after")
    def _has_an_adapter(self) -> Self:
        if not self.is_set:
            self.refuse_changed(because="without lora.rank")
        return self

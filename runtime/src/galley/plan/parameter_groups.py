"""Gives each tensor its weight decay and learning-rate factor, alike on every backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from galley.errors import InputError
from galley.family import TensorSpec
from galley.recipe.schema import Optimizer


@dataclass(frozen=True, order=True)
class ParamGroup:
    weight_decay: float
    lr_factor: float


def param_groups(settings: Optimizer, tensors: Mapping[str, TensorSpec]) -> dict[str, ParamGroup]:
    for key, patterns in (
        ("no_weight_decay", settings.no_weight_decay),
        ("lr_scale", settings.lr_scale),
    ):
        for pattern in patterns or ():
            if not any(fnmatchcase(name, pattern) for name in tensors):
                raise InputError(
                    f"optimizer.{key}: '{pattern}' matches no tensor. Patterns are "
                    "globs over whole "
                    f"names, such as {', '.join(list(tensors)[:3])}."
                )

    def group_of(name: str) -> ParamGroup:
        if settings.no_weight_decay is None:
            exempt = len(tensors[name].shape) == 1
        else:
            exempt = any(fnmatchcase(name, pattern) for pattern in settings.no_weight_decay)
        factors = (
            f for pattern, f in reversed(settings.lr_scale.items()) if fnmatchcase(name, pattern)
        )
        return ParamGroup(0.0 if exempt else settings.weight_decay, next(factors, 1.0))

    return {name: group_of(name) for name in tensors}

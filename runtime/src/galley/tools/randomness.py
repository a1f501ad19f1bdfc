"""Seeds the random generators of users' code, of which every worker has inherited the same copy."""

import random
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from galley.seeds import derive_seed


def find_generators(modules: Iterable[ModuleType]) -> list[Any]:
    """Returns the generators that these modules and their classes keep in variables."""
    kinds: tuple[type, ...] = (random.Random,)
    if numpy := sys.modules.get("numpy"):
        kinds += (numpy.random.Generator, numpy.random.RandomState)
    values = [value for module in modules for value in vars(module).values()]
    # `isinstance` would wake lazy proxies.
    classes = [value for value in values if issubclass(type(value), type)]
    values += [value for each in classes for value in vars(each).values()]
    return [value for value in values if issubclass(type(value), kinds)]


def seed_generators(generators: Iterable[Any], seed: int) -> None:
    """Seeds these and the global ones, so that a call does not depend on the worker it gets."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):  # it imports `numpy.random` only on first use
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    for index, generator in enumerate(generators):
        own = derive_seed(seed, index) % 2**32
        if bits := getattr(generator, "bit_generator", None):
            bits.state = type(bits)(own).state
        else:
            generator.seed(own)

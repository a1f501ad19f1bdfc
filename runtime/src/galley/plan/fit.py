"""Whether a recipe fits a kind of device, and which layouts would."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from galley.family import Config, ModelFamily, expert_count
from galley.plan.dimensions import Dimensions
from galley.plan.layout import layout_problems, placement_problems
from galley.plan.memory import Parts, memory_by_phase
from galley.plan.placement import Placement
from galley.recipe import Recipe

USABLE_SHARE = 0.9  # the rest goes to the runtime, communication buffers and fragmentation
MOST_SUGGESTIONS = 4
DEGREES = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: float
    is_host: bool = False
    """A CPU, which computes in float32 unless told otherwise."""

    def shared_by(self, recipe: Recipe) -> "Device":
        """A host's ranks have one memory between them."""
        sharers = recipe.cluster.devices_per_node if self.is_host else 1
        return replace(self, memory_bytes=self.memory_bytes / sharers)


@dataclass(frozen=True)
class Fit:
    recipe: Recipe
    family: ModelFamily
    config: Config
    """Of the text model, after any trimming."""
    device: Device

    @cached_property
    def dimensions(self) -> Dimensions:
        return Dimensions.of(self.family, self.config)

    @cached_property
    def phases(self) -> dict[str, Parts]:
        return self._phases(self.recipe)

    @cached_property
    def problems(self) -> list[str]:
        return self._problems(self.recipe)

    def alternatives(self) -> list[str]:
        """Overrides that fit on the same devices, those that change least first."""
        recipe, trainer = self.recipe, self.recipe.trainer
        options: dict[tuple[str, str], tuple[Any, ...]] = {
            ("trainer", "recompute"): (True,),
            ("trainer", "cp"): DEGREES[:3],
        }
        if trainer.backend == "megatron":
            options |= {("trainer", "tp"): DEGREES[:4], ("trainer", "pp"): DEGREES}
            options |= {("trainer", "ep"): DEGREES} if expert_count(self.config) else {}
        elif not trainer.offload_optimizer:
            options["trainer", "offload_params"] = (True,)
        if recipe.rollout.engine == "vllm":
            options["rollout", "tp"] = DEGREES[:4]
        present = {key: getattr(getattr(recipe, key[0]), key[1]) for key in options}
        choices = [dict.fromkeys((present[key], *values)) for key, values in options.items()]
        candidates = (
            {
                key: value
                for key, value in zip(options, values, strict=True)
                if value != present[key]
            }
            for values in product(*choices)
        )

        def distance(changes: dict[tuple[str, str], Any]) -> float:
            return sum(
                1 if v is True else 1 + abs(math.log(v / present[k])) for k, v in changes.items()
            )

        found: list[dict[tuple[str, str], Any]] = []
        for changes in sorted(candidates, key=distance):
            is_new = not any(earlier.items() <= changes.items() for earlier in found)
            if is_new and len(found) < MOST_SUGGESTIONS and self._works(_changed(recipe, changes)):
                found.append(changes)
        return [" ".join(f"{'.'.join(k)}={str(v).lower()}" for k, v in c.items()) for c in found]

    def _works(self, recipe: Recipe) -> bool:
        placement, trainer = Placement.of(recipe), recipe.trainer
        return not (
            any(layout_problems(trainer, placement.trainer_devices, self.config))
            or self._problems(recipe)
            or any(placement.trainer_problems(trainer.tp))
            or any(placement_problems(placement, self.config))
        )

    def _phases(self, recipe: Recipe) -> dict[str, Parts]:
        dtype = recipe.trainer.dtype
        width = 4 if dtype == "float32" or (dtype == "auto" and self.device.is_host) else 2
        return memory_by_phase(
            recipe, self.dimensions, width, self.device.memory_bytes, self.device.is_host
        )

    def _problems(self, recipe: Recipe) -> list[str]:
        problems, rollout = [], recipe.rollout
        if rollout.placement == "colocated" and rollout.memory_fraction > USABLE_SHARE:
            problems.append(
                f"rollout.memory_fraction is above the {USABLE_SHARE} that a trainer's "
                "process leaves free"
            )
        for phase, parts in self._phases(recipe).items():
            is_vllm = phase == "sampling" and recipe.rollout.engine == "vllm"
            share = recipe.rollout.memory_fraction if is_vllm else USABLE_SHARE
            needed, limit = sum(parts.values()), share * self.device.memory_bytes
            if round(needed) > round(limit):
                room = "rollout.memory_fraction gives it" if is_vllm else "the usable memory is"
                problems.append(
                    f"{phase} needs about {needed / 2**30:.1f} GiB a device, and {room} "
                    f"{limit / 2**30:.1f} GiB"
                )
        return problems


def _changed(recipe: Recipe, changes: dict[tuple[str, str], Any]) -> Recipe:
    sections = {
        section: getattr(recipe, section).model_copy(
            update={key: value for (owner, key), value in changes.items() if owner == section}
        )
        for section in ("trainer", "rollout")
    }
    return recipe.model_copy(update=sections)

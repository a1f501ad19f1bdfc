"""Suggests overrides with which a recipe fits its devices, the best first."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from galley.errors import InputError
from galley.plan.checks import check_recipe
from galley.plan.fit import USABLE_SHARE, Fit
from galley.plan.layout import describe_layout, layout_problems
from galley.plan.pass_memory import indivisible_tokens
from galley.plan.placement import Placement
from galley.plan.sampler_memory import MARGIN
from galley.plan.search import fitting_layouts, fitting_samplers, with_stages
from galley.plan.step_cost import step_cost
from galley.recipe import Recipe
from galley.recipe.overlays import leaves
from galley.recipe.rollout import ENGINE_KEYS, Rollout
from galley.recipe.schema import Trainer

BACKENDS = ("megatron", "fsdp")
LORA_RANKS = (32, 16, 8, 4, 2, 1)
LORA_RATE_FACTOR = 10
MICROBATCH_TOKENS = tuple(2**power for power in range(10, 17))
TUNED_LAYOUTS = 24
"""This many of a backend's layouts get their best recomputation, offloading and micro-batch."""
# These multiply a cost, so that a narrow fit loses, and a key changes only for a reason.
NARROW_PENALTY, CHANGE_PENALTY = 1.5, 1.01
LARGE_HOST_BYTES = 2 * 2**40
USUAL_NODE, MAX_DEVICES = 8, 1024


@dataclass(frozen=True)
class Suggestion:
    overrides: str
    """This is empty if the recipe is best as it is."""
    reason: str
    fit: Fit


def suggestions(fit: Fit) -> list[Suggestion]:
    """Returns each backend's best settings, with and without LoRA. The layout may be invalid."""
    total = fit.recipe.cluster.devices
    counts = sorted(range(1, total), key=lambda count: abs(count - total / 2))
    found = _search(fit, list(_near_arrangements(fit))) or _search(fit, _splits(fit, counts))
    return _described(fit.recipe, found)


def on_more_devices(fit: Fit) -> Suggestion | None:
    """Doubles the devices until something fits, and returns the best that then does."""
    cluster = fit.recipe.cluster
    while cluster.devices < MAX_DEVICES and not fit.device.is_host:
        keys: dict[str, Any] = {"nodes": 2 * cluster.nodes, "launcher": "ray"}
        if cluster.nodes == 1 and cluster.devices_per_node < USUAL_NODE:
            keys = {"devices_per_node": min(2 * cluster.devices_per_node, USUAL_NODE)}
        cluster = cluster.model_copy(update=keys)
        larger = fit.changed(fit.recipe.model_copy(update={"cluster": cluster}))
        halves = _splits(larger, [cluster.devices // 2])
        if found := _search(larger, list(_near_arrangements(larger))) or _search(larger, halves):
            return _described(fit.recipe, found)[0]
    return None


def _near_arrangements(fit: Fit) -> Iterator[Recipe]:
    """Yields the recipe, and then with its sampler colocated or of the other kind."""
    recipe, rollout = fit.recipe, fit.recipe.rollout
    if Placement.of(recipe).trainer_devices > 0:
        yield from _with_either_engine(fit, recipe)
    if rollout.placement == "split":
        keys = {"placement": "colocated", "devices": None, "keep_stale_cache": False}
        yield from _with_either_engine(fit, recipe.with_keys("rollout", **keys))


def _splits(fit: Fit, counts: list[int]) -> list[Recipe]:
    """Returns the recipe with each of these numbers of devices set apart for its sampler."""
    recipe = fit.recipe
    if not recipe.algorithm.needs.rollouts:
        return []
    splits = (recipe.with_keys("rollout", placement="split", devices=count) for count in counts)
    return [own for split in splits for own in _with_either_engine(fit, split)]


def _with_either_engine(fit: Fit, recipe: Recipe) -> Iterator[Recipe]:
    """Also yields each with the teacher's weights on the host, where they can be."""
    recipes, engine = [recipe], recipe.rollout.engine
    if recipe.algorithm.needs.rollouts and (engine == "vllm" or not fit.device.is_host):
        defaults = {key: Rollout.model_fields[key].default for key in ENGINE_KEYS[engine]}
        other = "builtin" if engine == "vllm" else "vllm"
        recipes.append(recipe.with_keys("rollout", engine=other, **defaults))
    yield from recipes
    layout = getattr(recipe.algorithm, "teacher_layout", None)
    if layout and layout.backend == "fsdp" and not layout.offload_params:
        offloaded = layout.model_copy(update={"offload_params": True})
        yield from (own.with_keys("algorithm", teacher_layout=offloaded) for own in recipes)


def _search(fit: Fit, arrangements: list[Recipe]) -> list[Fit]:
    """Searches with the recipe's own `lora`, and with an adapter if it has none."""

    def first_that_fits(rank: int | None) -> list[Fit]:
        own = fit
        for recipe in arrangements:
            own = own.changed(_with_rank(recipe, rank) if rank else recipe)
            if found := _best_of_each_backend(own):
                return found
        return []

    lora = fit.recipe.lora
    found = first_that_fits(None)
    ranks = [] if lora.path else [rank for rank in LORA_RANKS if rank < (lora.rank or math.inf)]
    if found or not ranks:
        return found if lora.is_set else found + first_that_fits(ranks[0])
    if not (smallest := first_that_fits(ranks[-1])):
        return []
    return next(filter(None, map(first_that_fits, ranks[:-1])), smallest)


def _with_rank(recipe: Recipe, rank: int) -> Recipe:
    if not recipe.lora.is_set:  # loading drops the keys that name the model's own tensors
        lr = float(f"{LORA_RATE_FACTOR * recipe.optimizer.lr:.6g}")
        recipe = recipe.with_keys("optimizer", lr=lr, lr_scale={}, no_weight_decay=None)
    return recipe.with_keys("lora", rank=rank)


def _best_of_each_backend(fit: Fit) -> list[Fit]:
    """Returns each backend's best settings that fit, beside the best sampler that leaves room."""
    if not (samplers := fitting_samplers(fit)):
        return []
    # If a trainer fits beside any sampler, it fits beside the smallest that is sent the same.
    by_size = sorted(samplers, key=_sampler_bytes, reverse=True)
    smallest = {own.workload.merges_adapter: own for own in by_size}.values()
    tried = [samplers[0]]
    tried += [
        own
        for own in smallest
        if own.workload != samplers[0].workload or _sampler_bytes(own) < _sampler_bytes(samplers[0])
    ]
    found = []
    for backend in BACKENDS:
        if best := next(filter(None, (_best_trainer(own, backend) for own in tried)), None):
            paired = (_confirmed(own, best.recipe.trainer) for own in samplers)
            found.append(next(filter(None, paired)))
    return found


def _sampler_bytes(fit: Fit) -> float:
    """Returns what the sampler holds while a trainer's tensors may be on the same device."""
    if fit.recipe.rollout.placement == "split":
        return 0
    return fit.sampler.weights + fit.sampler.cache * (fit.recipe.rollout.engine == "builtin")


def _best_trainer(fit: Fit, backend: str) -> Fit | None:
    own, unit = fit.recipe.trainer, indivisible_tokens(fit.recipe)
    budgets = {unit, *(n for n in (own.tokens_per_microbatch, *MICROBATCH_TOKENS) if n > unit)}
    offloads = ("offload_optimizer", "offload_params")[: 1 + (backend == "fsdp")]
    roomy = {"recompute": False, **dict.fromkeys(offloads, False)}

    def cost(trainer: Trainer) -> float:
        changes = sum(value != vars(own)[key] for key, value in vars(trainer).items())
        return step_cost(fit, trainer) * CHANGE_PENALTY**changes

    def promise(layout: Trainer) -> float:
        tokens = max(unit, MICROBATCH_TOKENS[2] * layout.tp * layout.cp)
        return cost(layout.model_copy(update=roomy | {"tokens_per_microbatch": tokens}))

    layouts = sorted(fitting_layouts(fit, backend), key=promise)
    options = [
        layout.model_copy(
            update=roomy | offload | {"recompute": recompute, "tokens_per_microbatch": budget}
        )
        for layout in layouts[:TUNED_LAYOUTS]
        for recompute, budget in product((False, True), sorted(budgets))
        for offload in ({}, *({key: True} for key in offloads))
    ]
    if backend == "fsdp" and not own.keep_unsharded:  # the user has found the estimate too low
        options = [o.model_copy(update={"keep_unsharded": False}) for o in options]
    placement = Placement.of(fit.recipe)
    if own.backend == backend and layouts and _is_valid(fit, own, placement):
        options.append(own)
    best, lowest = None, math.inf
    for at_least, option in sorted(((cost(own), own) for own in options), key=lambda pair: pair[0]):
        if at_least >= lowest:
            break
        for spare, penalty in ((MARGIN, 1.0), (0.0, NARROW_PENALTY)):
            if at_least * penalty < lowest and (trainer := with_stages(fit, option, spare)):
                price = penalty * cost(trainer)
                if price < lowest and (confirmed := _confirmed(fit, trainer)):
                    best, lowest = confirmed, price
                break
    return best


def _is_valid(fit: Fit, trainer: Trainer, placement: Placement) -> bool:
    problems = layout_problems(trainer, placement.trainer_devices, fit.config)
    return not (any(problems) or any(placement.trainer_problems(trainer.tp)))


def _confirmed(fit: Fit, trainer: Trainer) -> Fit | None:
    """Returns the whole plan for these settings if it finds no problem."""
    fit = fit.changed(fit.recipe.model_copy(update={"trainer": trainer}))
    with suppress(InputError):
        if fit.untrimmed:
            fit = replace(fit, config=check_recipe(fit.recipe, fit.untrimmed)[1])
        return None if fit.problems else fit
    return None


def _described(recipe: Recipe, found: Iterable[Fit]) -> list[Suggestion]:
    """Orders them: what a usual host holds, then what trains the same weights, then the fastest."""

    def order(fit: Fit) -> tuple[bool, bool, float]:
        cost = step_cost(fit, fit.recipe.trainer) * NARROW_PENALTY ** bool(fit.warnings)
        is_large = sum(fit.host_memory.values()) > LARGE_HOST_BYTES
        return is_large, fit.recipe.lora != recipe.lora, cost

    return [
        Suggestion(_overrides(recipe, fit.recipe), _reason(recipe, fit), fit)
        for fit in sorted(found, key=order)
    ]


def _overrides(recipe: Recipe, changed: Recipe) -> str:
    sections = {"cluster", "trainer", "rollout", "lora", "algorithm"}
    before, after = (dict(leaves(own.model_dump(include=sections))) for own in (recipe, changed))
    keys = {key: value for key, value in after.items() if value != before.get(key, value)}
    if (engine := recipe.rollout.engine) != changed.rollout.engine:
        for key in ENGINE_KEYS[engine]:  # loading drops these, and after vLLM the placement too
            keys.pop(f"rollout.{key}", None)
        if changed.rollout.placement == "split":
            keys |= {key: after[key] for key in ("rollout.placement", "rollout.devices")}
    if changed.optimizer.lr != recipe.optimizer.lr:
        keys["optimizer.lr"] = changed.optimizer.lr
    return " ".join(f"{key}={json.dumps(value)}".replace('"', "") for key, value in keys.items())


def _reason(recipe: Recipe, fit: Fit) -> str:
    """Says what the settings are, what they cost, and how much room they leave."""
    changed, t, rollout = fit.recipe, fit.recipe.trainer, fit.recipe.rollout
    placement = Placement.of(changed)
    traits = {
        f"trains a LoRA adapter of rank {changed.lora.rank}": changed.lora != recipe.lora,
        **{
            f"must do without optimizer.{key}": getattr(recipe.optimizer, key)
            and not getattr(changed.optimizer, key)
            for key in ("lr_scale", "no_weight_decay")
        },
        "recomputes each layer": t.recompute,
        "offloads the optimizer": t.offload_optimizer,
        "keeps the weights on the host, which is slow": t.offload_params,
        "keeps the teacher on the host": changed.algorithm != recipe.algorithm,
        "has uneven stages": t.first_stage_layers or t.last_stage_layers,
        f"gives the sampler {placement.sampler_devices} devices of its own": placement.is_split,
        f"runs vLLM at TP{rollout.tp}": rollout.engine == "vllm",
        "uses the built-in sampler": rollout.engine == "builtin" != recipe.rollout.engine,
    }
    does = [trait for trait, holds in traits.items() if holds]
    if not (t.recompute or t.offload_optimizer or t.offload_params):
        does.insert(0, "needs neither recomputation nor offloading to train")
    totals = {phase: sum(parts.values()) / 2**30 for phase, parts in fit.phases.items()}
    phase = max((p for p in totals if p != "sampling"), key=totals.__getitem__)
    usable = USABLE_SHARE * fit.device.memory_bytes / 2**30
    return (
        f"{describe_layout(t, placement.trainer_devices)} {', '.join(does)}. "
        f"The {phase} phase needs {totals[phase]:.1f} of {usable:.1f} GiB, a node "
        f"{sum(fit.host_memory.values()) / 2**30:.0f} GiB of host memory, and a step moves "
        f"{sum(fit.traffic.values()) / 2**30:,.0f} GiB."
    ) + " It is a narrow fit." * bool(fit.warnings)

"""Estimates whether a recipe fits a kind of device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from galley.family import Config, ModelFamily
from galley.plan.adapter import VLLM_RANKS, Adapter
from galley.plan.dimensions import FLOAT32, Dimensions
from galley.plan.host_memory import host_memory
from galley.plan.memory import memory_by_phase, receiving_bytes
from galley.plan.pass_memory import microbatches
from galley.plan.peft_folder import adapter_of
from galley.plan.placement import Placement
from galley.plan.sampler_memory import MARGIN, SamplerMemory
from galley.plan.traffic import step_traffic
from galley.plan.unsharded import NOTHING_WHOLE, SPARE, Unsharded
from galley.plan.workload import AdapterSize, Parts, Stage, Workload, fullest_stages
from galley.recipe import Recipe

USABLE_SHARE = 0.9  # the rest goes to the runtime, communication buffers and fragmentation
SAMPLER_PARTS = ("sampler weights", "sampler cache")


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: float
    is_host: bool = False
    """True for a CPU, which computes in float32 by default."""
    platform: str | None = None

    def shared_by(self, recipe: Recipe) -> "Device":
        """Returns one rank's share of the device, since CPU ranks share their host's memory."""
        sharers = recipe.cluster.devices_per_node if self.is_host else 1
        return replace(self, memory_bytes=self.memory_bytes / sharers)


@dataclass(frozen=True)
class _Demand:
    """Compares the bytes that something needs on a device with the most that it can have."""

    subject: str
    needed: float
    limit: float
    limited_by: str = "the usable memory is"

    def is_met(self, spare: float = 0.0) -> bool:
        return round(self.needed) <= round((1 - spare) * self.limit)

    def __str__(self) -> str:
        return (
            f"{self.subject} needs about {self.needed / 2**30:.1f} GiB a device, and "
            f"{self.limited_by} {self.limit / 2**30:.1f} GiB"
        )


@dataclass(frozen=True)
class Fit:
    recipe: Recipe
    family: ModelFamily
    config: Config
    """The config of the text model, after any trimming."""
    device: Device
    teacher: Dimensions | None = None
    untrimmed: Config | None = None
    """The whole config of a model that is trimmed, since another layout trims it otherwise."""

    def changed(self, recipe: Recipe) -> "Fit":
        """Returns the fit of another recipe for the same models, without counting them again."""
        other = replace(self, recipe=recipe)
        kept = ["dimensions"]
        if recipe.lora == self.recipe.lora:
            kept += ["adapter", "_adapter_size", "_why_adapter_is_merged"]
        vars(other).update((name, getattr(self, name)) for name in kept)
        return other

    @cached_property
    def adapter(self) -> Adapter | None:
        return adapter_of(self.recipe, self.family, self.config)

    @cached_property
    def why_lora_is_merged(self) -> str | None:
        """Says why vLLM gets merged weights, or is None if the sampler takes the adapter alone."""
        rollout = self.recipe.rollout
        if not self.adapter or rollout.engine != "vllm":
            return None
        reasons = {
            "rollout.merge_lora is set": rollout.merge_lora,
            "its LoRA kernels have no float32": self._width == FLOAT32 and not self.device.is_host,
            self._why_adapter_is_merged: bool(self._why_adapter_is_merged),
            "a replica spans nodes": Placement.of(self.recipe).replica_nodes > 1,
            "of rollout.expert_parallel": rollout.expert_parallel,
            # vllm-ascend 0.23 gathers the low-rank product over ranks that each have all of it.
            "on Ascend its LoRA layers fail with rollout.tp": (
                self.device.platform == "ascend" and rollout.tp > 1
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @cached_property
    def dimensions(self) -> Dimensions:
        return Dimensions.of(self.family, self.config)

    @cached_property
    def workload(self) -> Workload:
        adapter, merges = self._adapter_size, bool(self.why_lora_is_merged)
        model, is_host = self.dimensions, self.device.is_host
        return Workload(model, self._width, is_host, adapter, merges, self.teacher)

    @cached_property
    def sampler(self) -> SamplerMemory:
        return SamplerMemory(self.recipe, self.dimensions, self._width, self.device.memory_bytes)

    @cached_property
    def unsharded(self) -> Unsharded:
        """What FSDP2 keeps whole. It follows from the recipe and the device's size alone."""
        recipe, t = self.recipe, self.recipe.trainer
        ranks = Placement.of(recipe).trainer_devices
        if t.backend != "fsdp" or ranks == 1 or t.offload_params or not t.keep_unsharded:
            return NOTHING_WHOLE

        def has_room(kept: Unsharded) -> bool:
            return self._leaves_spare(self._phases_keeping(kept)["backward"])

        accumulates = microbatches(recipe, ranks).per_step > recipe.algorithm.needs.updates
        options = [Unsharded(True, True), Unsharded(gradients=True)] if accumulates else []
        return next(filter(has_room, [*options, Unsharded(parameters=True)]), NOTHING_WHOLE)

    @cached_property
    def resident_sampler(self) -> Parts:
        """What the colocated built-in sampler keeps while the trainers work, if there is room.

        Its captured graphs last only as long as its weights and its cache stay where they are.
        """
        rollout, phases = self.recipe.rollout, self._phases_without_resident
        is_beside_trainer = rollout.engine != "vllm" and rollout.placement == "colocated"
        may_stay = rollout.keep_resident and is_beside_trainer and not self.device.is_host
        if not may_stay or "sampling" not in phases:
            return {}
        kept = {name: size for name, size in phases["sampling"].items() if name in SAMPLER_PARTS}
        return kept if all(self._leaves_spare(parts | kept) for parts in phases.values()) else {}

    @cached_property
    def phases(self) -> dict[str, Parts]:
        """The bytes of each part in each phase, on the device that is then the fullest."""
        kept = self.resident_sampler
        return {phase: parts | kept for phase, parts in self._phases_without_resident.items()}

    @cached_property
    def _phases_without_resident(self) -> dict[str, Parts]:
        return self._phases_keeping(self.unsharded)

    def _leaves_spare(self, parts: Parts) -> bool:
        """True if a phase of these parts leaves the `SPARE` share of the usable memory free."""
        return sum(parts.values()) <= (1 - SPARE) * USABLE_SHARE * self.device.memory_bytes

    def _phases_keeping(self, unsharded: Unsharded) -> dict[str, Parts]:
        each = [
            memory_by_phase(self.recipe, self.workload, self.sampler, stage, unsharded)
            for stage in fullest_stages(self.recipe.trainer, self.dimensions.layers)
        ]
        return {
            phase: max((own[phase] for own in each), key=lambda parts: sum(parts.values()))
            for phase in each[0]
        }

    @cached_property
    def host_memory(self) -> Parts:
        return host_memory(self.recipe, self.workload, self.sampler, self._sleep_keeps_weights)

    @cached_property
    def traffic(self) -> Parts:
        keeps = self._sleep_keeps_weights
        return step_traffic(self.recipe, self.workload, self.unsharded, self.sampler, keeps)

    @cached_property
    def problems(self) -> list[str]:
        problems, rollout = [], self.recipe.rollout
        if rollout.placement == "colocated" and rollout.memory_fraction > USABLE_SHARE:
            problems.append(
                f"rollout.memory_fraction is above the {USABLE_SHARE} that a trainer's "
                "process leaves free"
            )
        return problems + [str(demand) for demand in self._demands if not demand.is_met()]

    @cached_property
    def warnings(self) -> list[str]:
        """Describes what fits by this estimate, but so narrowly that it may fail on a device."""
        warnings = [
            f"{demand}, which leaves less than {MARGIN:.0%} to spare"
            for demand in self._demands
            if demand.is_met() and not demand.is_met(MARGIN)
        ]
        if self.recipe.rollout.engine == "vllm":
            sequences, states = self.sampler.max_num_seqs, self.sampler.max_states
            if states and sequences > states:
                warnings.append(
                    f"rollout.vllm_arguments sets max_num_seqs to {sequences}, and vLLM's cache "
                    f"holds the recurrent states of about {states} samples, so vLLM may refuse "
                    "to start"
                )
        return warnings

    def holds_stage(self, recipe: Recipe, stage: Stage, spare: float) -> bool:
        """True if a stage fits, under a recipe that differs from this one only in `trainer`."""
        phases = memory_by_phase(recipe, self.workload, self.sampler, stage)
        return all(demand.is_met(spare) for demand in self._phase_demands(phases))

    def holds_sampler(self, spare: float) -> bool:
        """True if the sampler has what it needs whatever the trainer's layout."""
        return all(demand.is_met(spare) for demand in self._sampler_demands())

    @cached_property
    def _adapter_size(self) -> AdapterSize | None:
        if not (adapter := self.adapter):
            return None
        return AdapterSize(*(adapter.count_parameters(of_experts=own) for own in (False, True)))

    @cached_property
    def _why_adapter_is_merged(self) -> str | None:
        """Gives a reason that holds in every layout."""
        if not (adapter := self.adapter):
            return None
        quirks = (
            q for q in self.family.quirks_for(self.config) if q.platform == self.device.platform
        )
        reasons = {
            f"it takes no rank above {VLLM_RANKS[-1]}": adapter.rank > VLLM_RANKS[-1],
            "the adapter has several ranks or alphas": not adapter.is_uniform,
            "the adapter covers a router": any(w.is_router for w in adapter.weights.values()),
            "the adapter covers only one of the experts' matrices": adapter.covers_part_of_experts,
            **{f"of the quirk {quirk.name}": quirk.merges_lora for quirk in quirks},
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @property
    def _width(self) -> int:
        dtype = self.recipe.trainer.dtype
        return 4 if dtype == "float32" or (dtype == "auto" and self.device.is_host) else 2

    @property
    def _sleep_keeps_weights(self) -> bool:
        """True if vLLM copies even the weights that a sync will replace to the host."""
        return self.recipe.rollout.engine == "vllm" and self.device.platform == "ascend"

    @cached_property
    def _demands(self) -> list[_Demand]:
        return [*self._phase_demands(self.phases), *self._sampler_demands()]

    def _phase_demands(self, phases: dict[str, Parts]) -> Iterator[_Demand]:
        for phase, parts in phases.items():
            if phase != "sampling" or self.recipe.rollout.engine != "vllm":
                yield _Demand(phase, sum(parts.values()), USABLE_SHARE * self.device.memory_bytes)

    def _sampler_demands(self) -> Iterator[_Demand]:
        if not self.recipe.algorithm.needs.rollouts:
            return
        rollout, sampler, memory = self.recipe.rollout, self.sampler, self.device.memory_bytes
        share = rollout.memory_fraction * memory
        if rollout.engine == "vllm":  # it makes do with the cache of one sample
            needed = sampler.weights + sampler.least_cache
            yield _Demand("sampling", needed, share, "rollout.memory_fraction gives it")
        if rollout.placement == "split":  # a replica keeps its cache while the weights arrive
            arriving = receiving_bytes(self.recipe, self.workload)
            if rollout.engine == "vllm":
                leaves = "rollout.memory_fraction leaves"
                yield _Demand("vLLM's end of the sync", arriving, memory - share, leaves)
            else:
                needed = sampler.weights + sampler.cache + arriving
                yield _Demand("the sampler's end of the sync", needed, USABLE_SHARE * memory)
        if rollout.engine == "builtin":
            budget = rollout.cache_gib * 2**30
            yield _Demand("one sample's cache", sampler.least_cache, budget, "rollout.cache_gib is")

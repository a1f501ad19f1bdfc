"""Assigns each rank and each replica of the sampler to a node and its devices."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from galley.recipe import schema
from galley.recipe.rollout import Rollout


@dataclass(frozen=True)
class WorkerSpec:
    """Places one process: a trainer's rank, or a replica. vLLM's starts its own TP workers."""

    role: Literal["rank", "replica"]
    number: int
    node: int
    devices: range
    """The indices of its devices within the node."""
    runs_vllm: bool = False

    def __str__(self) -> str:
        kind = "vLLM replica" if self.runs_vllm else "sampler replica"
        return f"{'rank' if self.role == 'rank' else kind} {self.number}"


@dataclass(frozen=True)
class Placement:
    """Ranks fill the nodes in order. Under `split`, the sampler has the last devices."""

    cluster: schema.Cluster
    rollout: Rollout

    @classmethod
    def of(cls, recipe: schema.Recipe) -> Self:
        return cls(recipe.cluster, recipe.rollout)

    @property
    def is_split(self) -> bool:
        return self.rollout.placement == "split"

    @property
    def sampler_devices(self) -> int:
        total = self.cluster.devices
        return (self.rollout.devices or total // 2) if self.is_split else total

    @property
    def trainer_devices(self) -> int:
        return self.cluster.devices - self.is_split * self.sampler_devices

    @property
    def ranks(self) -> list[WorkerSpec]:
        return [self._spec("rank", rank, rank, 1) for rank in range(self.trainer_devices)]

    @property
    def replicas(self) -> list[WorkerSpec]:
        if self.rollout.engine != "vllm" and not self.is_split:  # the ranks sample
            return []
        total, tp = self.cluster.devices, self.rollout.tp
        firsts = range(total - self.sampler_devices, total, tp)
        return [self._spec("replica", number, first, tp) for number, first in enumerate(firsts)]

    def sampler_problems(self) -> Iterator[str]:
        per_node, tp = self.cluster.devices_per_node, self.rollout.tp
        if self.is_split and not 0 < self.sampler_devices < self.cluster.devices:
            yield (
                f"rollout.placement=split gives the sampler {self.sampler_devices} of "
                f"{self.cluster.devices} devices, and sampler and trainer each need some. "
                "Set cluster.devices_per_node and rollout.devices"
            )
        elif self.sampler_devices % tp:
            yield f"rollout.tp {tp} does not divide the sampler's {self.sampler_devices} devices"
        elif any(spec.devices.stop > per_node for spec in self.replicas):
            yield f"a replica of rollout.tp {tp} would span nodes of {per_node} devices"

    def trainer_problems(self, trainer_tp: int) -> Iterator[str]:
        per_node = self.cluster.devices_per_node
        if self.trainer_devices > per_node and per_node % trainer_tp:
            yield f"a group of trainer.tp {trainer_tp} would span nodes of {per_node} devices"

    def _spec(
        self, role: Literal["rank", "replica"], number: int, first: int, count: int
    ) -> WorkerSpec:
        node, device = divmod(first, self.cluster.devices_per_node)
        runs_vllm = role == "replica" and self.rollout.engine == "vllm"
        return WorkerSpec(role, number, node, range(device, device + count), runs_vllm)


def needs_process_group(*layouts: schema.Trainer) -> bool:
    """True if even a lone rank needs one: Megatron keeps global state, and FSDP2 offloads by it."""
    return any(layout.backend == "megatron" or layout.offload_params for layout in layouts)

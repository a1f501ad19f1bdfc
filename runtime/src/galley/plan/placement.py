"""Assigns each rank and each replica of the sampler to a node and its devices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from galley.family import Config, expert_count
from galley.recipe import schema
from galley.recipe.rollout import Rollout


@dataclass(frozen=True)
class WorkerSpec:
    """Places one process: a trainer's rank, or a replica. vLLM's starts its own TP workers.

    A vLLM replica that spans nodes has its engine on the first, and a follower on each other one.
    """

    role: Literal["rank", "replica", "follower"]
    number: int
    """A follower has the number of its replica."""
    node: int
    devices: range
    """The indices of its devices within the node."""
    runs_vllm: bool = False
    node_rank: int | None = None
    """Its place among the nodes of a replica that spans several."""
    has_megatron_tp: bool = False
    """True for a rank whose policy is divided by Megatron's tensor parallelism."""

    def __str__(self) -> str:
        if self.role == "follower":
            return f"follower {self.node_rank} of vLLM replica {self.number}"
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
        count = tp // self.replica_nodes
        specs = [self._spec("replica", number, first, count) for number, first in enumerate(firsts)]
        return [replace(spec, node_rank=0) for spec in specs] if self.replica_nodes > 1 else specs

    @property
    def replica_nodes(self) -> int:
        """The number of nodes that one replica takes."""
        return max(1, self.rollout.tp // self.cluster.devices_per_node)

    @property
    def followers(self) -> list[WorkerSpec]:
        return [
            replace(head, role="follower", node=head.node + node_rank, node_rank=node_rank)
            for head in self.replicas
            for node_rank in range(1, self.replica_nodes)
        ]

    def on_one_node(self, spec: WorkerSpec) -> WorkerSpec:
        """Moves a worker to a single node that has all the cluster's devices, in their order."""
        first = spec.node * self.cluster.devices_per_node + spec.devices.start
        return replace(spec, node=0, devices=range(first, first + len(spec.devices)))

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
        elif tp % per_node and (
            tp > per_node or any(s.devices.stop > per_node for s in self.replicas)
        ):
            yield (
                f"a replica of rollout.tp {tp} would span nodes of {per_node} devices, which it "
                "can only if it takes them whole"
            )

    def expert_problems(self, config: Config) -> Iterator[str]:
        """Yields the reasons for which a replica's devices cannot share the model's experts."""
        experts, tp = expert_count(config), self.rollout.tp
        if not self.rollout.expert_parallel:
            if experts and (width := config["moe_intermediate_size"]) % tp:
                yield f"rollout.tp {tp} does not divide moe_intermediate_size {width}"
        elif not experts:
            yield "rollout.expert_parallel divides experts, and the model has none"
        elif experts % tp:
            yield f"rollout.expert_parallel: rollout.tp {tp} does not divide the {experts} experts"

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


def is_sharded(trainer: schema.Trainer, ranks: int) -> bool:
    """True if FSDP2 runs, so that each layer's weights are gathered for each pass."""
    return trainer.backend == "fsdp" and (ranks > 1 or trainer.offload_params)


def needs_process_group(*layouts: schema.Trainer) -> bool:
    """True if even a lone rank needs one: Megatron keeps global state, and FSDP2 offloads by it."""
    return any(layout.backend == "megatron" or layout.offload_params for layout in layouts)

"""Starts the processes that a recipe needs, with the launcher that it names."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from galley.cluster.group import WorkerGroup
from galley.cluster.in_process import InProcessPool
from galley.cluster.local import LocalPool
from galley.cluster.pool import WorkerPool
from galley.cluster.ray.address import running_cluster
from galley.cluster.worker_process import Launch
from galley.errors import InputError, require_extra
from galley.model.source import SourceModel
from galley.plan.placement import Placement, needs_process_group
from galley.platform import Platform, detect_platform, named_platform
from galley.recipe import schema
from galley.trainer.spec import TrainerSpec

PRELOAD = ("galley.trainer.trainer", "galley.sampler.builtin.sampler", "torch._dynamo")
VLLM_PRELOAD = ("galley.sampler.vllm.preload", "galley_vllm_cpu.worker")
ModelLayouts = list[tuple[schema.Trainer, SourceModel]]
"""Lists the layout and the source of the policy, and then of any teacher."""


def start_workers(
    placement: Placement,
    settings: schema.Trainer,
    source: SourceModel,
    *,
    here: Platform | None = None,
    run_folder: Path | None = None,
    teacher: TrainerSpec | None = None,
) -> WorkerGroup:
    """Starts the ranks and the sampler replicas, and returns the group of the ranks.

    With `here`, they run on this host and on that platform, whatever clusters are running.
    """
    cluster, models = placement.cluster, [(settings, source)]
    if teacher:
        models.append((teacher.settings, teacher.source))
    if any(layout.backend == "megatron" for layout, _ in models):
        require_extra("megatron", "megatron", "trainer.backend=megatron")
    if cluster.launcher == "ray":
        require_extra("ray", "ray", "cluster.launcher=ray")
        return WorkerGroup(_on_ray(placement, models, here, run_folder))
    launch = _launch_here(placement, models, here)
    if len(launch.specs) == 1 and not launch.distributed:
        return WorkerGroup(InProcessPool(launch.platform))
    return WorkerGroup(LocalPool(launch, 60 * cluster.timeout_minutes))


def _launch_here(placement: Placement, models: ModelLayouts, here: Platform | None) -> Launch:
    """Puts every worker on this host, and raises if the run does not fit on it."""
    cluster = placement.cluster
    if cluster.nodes > 1 and not here:
        raise InputError(
            f"cluster.nodes={cluster.nodes} needs cluster.launcher=ray and a running Ray cluster. "
            "Set RAY_ADDRESS, or use 'galley submit'; '--rehearse' runs all the ranks here."
        )
    platform = here or detect_platform()
    if not platform.holds(cluster.devices):
        raise InputError(
            f"The recipe needs {cluster.devices} devices, and this host has "
            f"{platform.device_count()}. '--rehearse' runs it on the CPU."
        )
    launch = _launch(platform, placement, models)
    return replace(launch, specs=[placement.on_one_node(spec) for spec in launch.specs])


def _launch(platform: Platform, placement: Placement, models: ModelLayouts) -> Launch:
    if placement.rollout.engine == "vllm" and (problem := platform.vllm_problem()):
        raise InputError(f"rollout.engine=vllm cannot run: {problem}")
    layouts, (settings, source) = [layout for layout, _ in models], models[0]
    replays_divided_experts = settings.routing_replay and placement.rollout.expert_parallel
    if replays_divided_experts and not platform.can_replay_divided_experts:
        raise InputError(
            f"On {platform.name}, vLLM reports only some tokens' experts under "
            "rollout.expert_parallel. Turn off that or trainer.routing_replay."
        )
    degrees = {layout.megatron_degrees for layout in layouts if layout.backend == "megatron"}
    if len(degrees) > 1 and not platform.can_mix_megatron_layouts:
        raise InputError(
            f"On {platform.name}, the Megatron models of a rank share one layout. Give "
            "algorithm.teacher_layout the trainer's degrees, or the backend fsdp."
        )
    kind = source.config["model_type"].removesuffix("_text")
    preload = (
        *PRELOAD,
        f"galley.trainer.{settings.backend}.backend",
        f"transformers.models.{kind}.modeling_{kind}",
    )
    ranks = [replace(rank, has_megatron_tp=settings.tp > 1) for rank in placement.ranks]
    distributed = len(ranks) > 1 or needs_process_group(*layouts)
    specs = [*ranks, *placement.replicas, *placement.followers]
    return Launch(platform, specs, distributed, preload, VLLM_PRELOAD)


def _on_ray(
    placement: Placement,
    models: ModelLayouts,
    here: Platform | None,
    run_folder: Path | None,
) -> WorkerPool:
    """Starts the workers on the running Ray cluster, or on a private one if there is none."""
    from galley.cluster.ray import connection
    from galley.cluster.ray.pool import RayPool

    cluster, shared = placement.cluster, [source.folder / "config.json" for _, source in models]
    with ExitStack() as connected, ExitStack() as probes:
        if address := None if here else running_cluster():
            connected.enter_context(connection.attached(address))
            platform = connection.cluster_platform()
            if platform.name == "cpu" and cluster.platforms and not named_platform():
                raise InputError(
                    f"The recipe is made for {' or '.join(cluster.platforms)}, and no node of the "
                    "Ray cluster declares a device. If such nodes start on demand, set "
                    f"GALLEY_PLATFORM={cluster.platforms[0]} and raise cluster.wait_minutes. "
                    "GALLEY_PLATFORM=cpu runs it on the CPUs."
                )
            launch = _launch(platform, placement, models)
        else:
            launch = _launch_here(placement, models, here)
            cluster = cluster.model_copy(update={"nodes": 1, "devices_per_node": cluster.devices})
            connected.enter_context(connection.private(launch, cluster.devices))
        if run_folder:  # a new file, since each node may have a folder of that name
            probe = NamedTemporaryFile(dir=run_folder.resolve(), prefix=".probe-")  # noqa: SIM115
            shared.append(Path(probes.enter_context(probe).name))
            shared[-1].chmod(0o644)
        return RayPool(launch, cluster, shared, connected.pop_all())

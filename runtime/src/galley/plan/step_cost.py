"""Ranks a trainer's settings by the work that they cause. It predicts no real time."""

from galley.plan.fit import Fit
from galley.plan.pass_memory import microbatches
from galley.plan.placement import Placement
from galley.plan.traffic import GATHERING, OFFLOADING, REDUCTION, trainer_traffic
from galley.plan.unsharded import NOTHING_WHOLE
from galley.plan.workload import pipeline_stages
from galley.recipe.schema import Trainer

# Round figures for one data-centre device, each per second. Only their ratios matter.
FLOPS = 4e14
MEMORY_BANDWIDTH, NODE_BANDWIDTH, NETWORK_BANDWIDTH, HOST_BANDWIDTH = 2e12, 1.5e11, 4e10, 1e10
LAYER_PASS_SECONDS = 5e-4
"""The time in which the host launches one layer's kernels."""
BUBBLE_FACTOR = 2
"""Real samples are shorter than the longest, so a pipeline has fewer micro-batches to fill it."""
HOST_ADAMW_SECONDS = 1e-8
"""The time in which a rank's few CPU cores update one parameter."""


def step_cost(fit: Fit, trainer: Trainer) -> float:
    """Returns the nominal seconds for which the slowest rank trains in one step."""
    t, model, workload = trainer, fit.dimensions, fit.workload
    recipe = fit.recipe.model_copy(update={"trainer": trainer})
    ranks, width = Placement.of(recipe).trainer_devices, workload.width
    tokens, count = microbatches(recipe, ranks)
    tokens /= t.cp

    def bandwidth(group: int) -> float:
        return NODE_BANDWIDTH if group <= recipe.cluster.devices_per_node else NETWORK_BANDWIDTH

    def exchange(degree: int, group: int) -> float:
        """Returns the seconds to send a rank's hidden states to the others and back."""
        return 2 * width * tokens * model.hidden * (1 - 1 / degree) / bandwidth(group)

    products = (2 if workload.adapter else 3) + t.recompute
    active = (model.active_weights + model.embedding) / model.layers
    weights = width * (model.layer_dense / t.tp + model.layer_experts / (t.ep * t.etp))
    layer = products * (
        2 * active * tokens / t.tp / FLOPS + weights / MEMORY_BANDWIDTH + LAYER_PASS_SECONDS
    )
    experts = t.ep * t.etp
    exchanges = 2 * exchange(t.tp, t.tp) + 2 * exchange(t.cp, t.tp * t.cp) / t.tp
    exchanges += model.experts_per_token * t.etp * exchange(experts, experts) / t.tp
    layer += (2 + t.recompute) * exchanges
    layers = max(stage.layers for stage in pipeline_stages(t, model.layers))
    pipeline = layer * layers * (count + BUBBLE_FACTOR * (t.pp - 1) / t.vpp)

    unsharded = fit.changed(recipe).unsharded if t.backend == "fsdp" else NOTHING_WHOLE
    moved = trainer_traffic(recipe, workload, unsharded)
    on_host = moved[OFFLOADING] / HOST_BANDWIDTH
    on_host += t.offload_params * HOST_ADAMW_SECONDS * workload.trained
    between_ranks = (moved[REDUCTION] + moved[GATHERING]) / bandwidth(ranks // t.pp)
    return pipeline + (between_ranks + on_host) / ranks

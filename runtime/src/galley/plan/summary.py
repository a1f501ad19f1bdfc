"""Writes out a plan, as data and as text."""

import textwrap
from itertools import groupby
from typing import Any

from galley.family.tensors import count_parameters
from galley.plan.fit import Fit
from galley.plan.host_memory import disk_space
from galley.plan.layout import describe_layout
from galley.plan.placement import Placement, WorkerSpec
from galley.plan.suggest import MAX_DEVICES, Suggestion, on_more_devices, suggestions
from galley.plan.workload import Parts
from galley.recipe import Recipe

# A paused sample holds each token in arrays, and as a Python number in the prompt that resumes it.
DRIVER_BYTES_PER_TOKEN = 64
LINE_WIDTH = 100


def summarise(fit: Fit, *, suggest: bool = False) -> dict[str, Any]:
    """Returns the plan as JSON's types. It has suggestions if asked, or if it does not fit."""
    recipe, placement = fit.recipe, Placement.of(fit.recipe)
    advised = advice(fit) if suggest or fit.problems else {"suggestions": [], "more_devices": None}
    specs = sorted(
        [*placement.ranks, *placement.replicas, *placement.followers], key=lambda spec: spec.node
    )
    return {
        "model": recipe.model.describe(),
        "parameters": fit.dimensions.parameters,
        "lora": describe_adapter(fit),
        "teacher": describe_teacher(fit),
        "layout": describe_layout(recipe.trainer, placement.trainer_devices),
        "unsharded": fit.unsharded.names,
        "batch": _batch(recipe, placement.trainer_devices // recipe.trainer.replica_size),
        "nodes": [_node(recipe, list(own)) for _, own in groupby(specs, lambda spec: spec.node)],
        "device": fit.device.name,
        "device_gib": fit.device.memory_bytes / 2**30,
        "memory_gib": {phase: _in_gib(parts) for phase, parts in fit.phases.items()},
        "sample_state_gib": fit.sampler.state / 2**30 * recipe.algorithm.needs.rollouts,
        "host_gib": _in_gib(fit.host_memory),
        "disk_gib": _in_gib(disk_space(recipe, fit.workload)),
        "moved_gib": _in_gib(fit.traffic),
        "max_num_seqs": fit.sampler.max_num_seqs if recipe.rollout.engine == "vllm" else None,
        "in_flight": _in_flight(recipe) if recipe.rollout.max_staleness else None,
        "fits": not fit.problems,
        "problems": fit.problems,
        "warnings": fit.warnings,
        "alternatives": [own["overrides"] for own in advised["suggestions"] if fit.problems],
        **advised,
    }


def advice(fit: Fit) -> dict[str, Any]:
    """Returns the overrides that fit, or if none do, the best on enough devices."""
    found = suggestions(fit)
    larger = None if found else on_more_devices(fit)
    return {
        "suggestions": [_suggestion(own) for own in found],
        "more_devices": larger and _suggestion(larger),
    }


def _suggestion(suggestion: Suggestion) -> dict[str, Any]:
    devices = suggestion.fit.recipe.cluster.devices
    return {"overrides": suggestion.overrides, "reason": suggestion.reason, "devices": devices}


def _in_gib(parts: Parts) -> dict[str, float]:
    return {part: size / 2**30 for part, size in parts.items()}


def describe_adapter(fit: Fit) -> str | None:
    if not (adapter := fit.adapter):
        return None
    start = f", from {adapter.folder}" if adapter.folder else ""
    ranks = " and ".join(map(str, sorted({weight.rank for weight in adapter.weights.values()})))
    alpha = f", alpha {adapter.alpha:g}" if adapter.is_uniform else ""
    text = f"rank {ranks}{alpha}{start}; {count_parameters(adapter.tensors):,} parameters train"
    if reason := fit.why_lora_is_merged:
        return f"{text}; vLLM is sent merged weights, because {reason}"
    return text + "; vLLM is sent the adapter alone" * (fit.recipe.rollout.engine == "vllm")


def describe_teacher(fit: Fit) -> str | None:
    if not (fit.teacher and (recipe := fit.recipe.for_teacher)):
        return None
    layout = describe_layout(recipe.trainer, Placement.of(recipe).trainer_devices)
    return f"{recipe.model.describe()}: {fit.teacher.parameters:,} parameters, on {layout}"


def describe_unsharded(names: list[str]) -> str | None:
    return f"each rank keeps whole {' and '.join(names)} between micro-batches" if names else None


def _batch(recipe: Recipe, data_ranks: int) -> dict[str, int]:
    prompts, size = recipe.rows_per_step, recipe.samples_per_row
    return {
        "prompts": prompts,
        "samples_per_prompt": size,
        "samples": prompts * size,
        "updates": recipe.algorithm.needs.updates,
        "data_ranks": data_ranks,
        "longest_sample_tokens": recipe.data.max_prompt_tokens + recipe.longest_response,
        "tokens_per_microbatch": recipe.trainer.tokens_per_microbatch,
        "length_multiple": recipe.trainer.row_multiple,
    }


def _in_flight(recipe: Recipe) -> dict[str, float]:
    samples = recipe.max_rows_in_flight * recipe.samples_per_row
    tokens = samples * (recipe.data.max_prompt_tokens + recipe.longest_response)
    return {
        "max_staleness": recipe.rollout.max_staleness,
        "samples": samples,
        "driver_gib": tokens * DRIVER_BYTES_PER_TOKEN / 2**30,
    }


def _node(recipe: Recipe, specs: list[WorkerSpec]) -> dict[str, list[int]]:
    ranks = [spec.number for spec in specs if spec.role == "rank"]
    stage_size = Placement.of(recipe).trainer_devices // recipe.trainer.pp  # stages vary slowest
    return {
        "ranks": ranks,
        "stages": sorted({rank // stage_size for rank in ranks}) if recipe.trainer.pp > 1 else [],
        "replicas": [spec.number for spec in specs if spec.role != "rank"],
    }


def as_text(plan: dict[str, Any]) -> str:
    batch = plan["batch"]
    lines = [
        f"Model   {plan['model']}: {plan['parameters']:,} parameters",
        *(
            f"{label:8}{plan[label.lower()]}"
            for label in ("LoRA", "Teacher")
            if plan[label.lower()]
        ),
        f"Layout  {plan['layout']}; every layout rule holds",
        *([f"        {text}"] if (text := describe_unsharded(plan["unsharded"])) else []),
        "Batch   {prompts} prompts x {samples_per_prompt} = {samples} samples a step, in {updates} "
        "update(s) over {data_ranks} data rank(s)".format(**batch),
        "        samples of up to {longest_sample_tokens} tokens, micro-batches of "
        "{tokens_per_microbatch}, padded to a multiple of {length_multiple}".format(**batch),
    ]
    if plan["max_num_seqs"]:
        lines.append(f"        a vLLM replica runs up to {plan['max_num_seqs']} samples at once")
    if state := plan["sample_state_gib"]:
        lines.append(
            f"        a running sample's recurrent state takes {1024 * state:.3g} MiB a device"
        )
    if in_flight := plan["in_flight"]:
        lines.append(
            "        at a staleness of {max_staleness}, up to {samples} samples are in flight, and "
            "take up to {driver_gib:.2g} GiB of the driver's own memory".format(**in_flight)
        )
    engine = "vLLM" if plan["max_num_seqs"] else "sampler"
    labels = {"ranks": "ranks", "stages": "pipeline stages", "replicas": f"{engine} replicas"}
    for number, node in enumerate(plan["nodes"]):
        held = (f"{labels[kind]} {_span(numbers)}" for kind, numbers in node.items() if numbers)
        lines.append(f"Node {number:<3}{', '.join(held)}")
    phases = plan["memory_gib"]
    parts = dict.fromkeys(part for sizes in phases.values() for part in sizes)
    table = {part: [sizes.get(part) for sizes in phases.values()] for part in parts}
    table["total"] = [sum(sizes.values()) for sizes in phases.values()]
    lines += ["", f"{'GiB a device':16}" + "".join(f"{phase:>16}" for phase in phases)]
    for part, sizes in table.items():
        cells = (f"{'-' if size is None else format(size, '.2f'):>16}" for size in sizes)
        lines.append(f"{part:16}{''.join(cells)}")
    totals = {"host_gib": "Host memory a node", "disk_gib": "Disk", "moved_gib": "A step moves"}
    lines += ["", *(f"{label:20}{_sum_of(plan[key])}" for key, label in totals.items())]
    if plan["warnings"]:
        lines += ["", *(f"Warning: {warning}." for warning in plan["warnings"])]
    device = f"{plan['device']} ({plan['device_gib']:.0f} GiB)"
    if plan["fits"]:
        lines += ["", f"By this estimate it fits {device}."]
    else:
        lines += ["", f"It does not fit {device}:", *(f"  {own}." for own in plan["problems"])]
    if plan["suggestions"] or not plan["fits"]:
        lines += ["", *advice_as_text(plan)]
    return "\n".join(lines)


def advice_as_text(advised: dict[str, Any]) -> list[str]:
    heading, found = "These overrides fit, best first:", advised["suggestions"]
    if larger := advised["more_devices"]:
        heading, found = f"Nothing fits these devices. {larger['devices']} would do:", [larger]
    elif not found:
        return [
            f"Nothing fits, and doubling the devices up to {MAX_DEVICES} does not help. "
            "One sample, and one replica of the sampler at the largest rollout.tp that divides the "
            "model's heads, must each fit. Use devices with more memory, or shorter samples."
        ]
    lines = [heading]
    for number, own in enumerate(found, 1):
        lines += textwrap.wrap(f"{number}. {own['reason']}", LINE_WIDTH, subsequent_indent="   ")
        lines.append(f"     {own['overrides'] or '(the recipe as it is)'}")
    return lines


def _sum_of(parts: dict[str, float]) -> str:
    terms = ", ".join(f"{part} {size:,.2f}" for part, size in parts.items() if size)
    return f"{sum(parts.values()):,.2f} GiB: {terms}" if terms else "nothing"


def _span(numbers: list[int]) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])

"""Turns a recipe into the arguments of vLLM's engine."""

from collections.abc import Sequence
from typing import Any

from galley.cluster.group import WorkerGroup
from galley.cluster.worker import Worker
from galley.family import Quirk
from galley.family.tensors import context_length
from galley.plan.adapter import VLLM_RANKS
from galley.plan.fit import Fit
from galley.recipe import Recipe
from galley.trainer.trainer import Trainer

# vLLM lays a vision tower out even to skip it, and would have its heads divide by TP.
TEXT_ONLY = {"language_model_only": True, "mm_encoder_tp_mode": "data"}


def engine_arguments(
    workers: WorkerGroup, policy: Trainer, recipe: Recipe, quirks: Sequence[Quirk]
) -> dict[str, Any]:
    """Merges the arguments of the plan, the quirks, the recipe and the platform. Later ones win."""
    source = policy.spec.source
    device = workers.call("measuring memory", Worker.describe_device)[0].shared_by(recipe)
    fit = Fit(recipe, source.family, source.text_config, device)
    arguments: dict[str, Any] = {
        "load_format": "dummy",  # the first sync fills it
        "max_num_seqs": fit.sampler.max_num_seqs,
        "enable_prefix_caching": True,  # for a hybrid model, 0.23 leaves it off
    }
    arguments |= {name: v for quirk in quirks for name, v in quirk.vllm_arguments.items()}
    if (adapter := policy.spec.adapter) and not fit.why_lora_is_merged:
        rank = min(rank for rank in VLLM_RANKS if rank >= adapter.rank)
        arguments |= {"enable_lora": True, "max_lora_rank": rank, "load_format": "auto"}
    if recipe.trainer.routing_replay:
        arguments["enable_return_routed_experts"] = True
    return arguments | _from_recipe(recipe, policy) | workers.platform.vllm_arguments()


def _from_recipe(recipe: Recipe, policy: Trainer) -> dict[str, Any]:
    rollout, source = recipe.rollout, policy.spec.source
    arguments: dict[str, Any] = {
        "model": str(source.folder),
        "dtype": str(policy.dtype).removeprefix("torch."),
        "tensor_parallel_size": rollout.tp,
        "enable_expert_parallel": rollout.expert_parallel,
        "distributed_executor_backend": "mp" if rollout.tp > 1 else "uni",
        "gpu_memory_utilization": rollout.memory_fraction,
        "enforce_eager": rollout.eager,
        "enable_sleep_mode": rollout.placement == "colocated",
        "max_model_len": recipe.longest_sequence,
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",  # not the checkpoint's own sampling settings
        "skip_tokenizer_init": True,
        **(TEXT_ONLY if "vision_config" in source.config else {}),
        **rollout.vllm_arguments,
    }
    # vLLM 0.35 takes max_position_embeddings as the limit, and does not scale it by YaRN's factor.
    positions, config = context_length(source.text_config), source.text_config
    if positions > config.get("max_position_embeddings", positions):
        longer: dict[str, Any] = {"max_position_embeddings": positions}
        longer = {"text_config": longer} if "text_config" in source.config else longer
        arguments["hf_overrides"] = longer | arguments.get("hf_overrides", {})
    return arguments

"""Defines a recipe's `rollout` section, which says how answers are sampled, and where."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from galley.recipe.section import Section, Text

ENGINE_KEYS = {
    "builtin": ("cache_gib", "keep_resident"),
    "vllm": (
        "tp",
        "expert_parallel",
        "memory_fraction",
        "eager",
        "per_sample_seeds",
        "keep_stale_cache",
        "merge_lora",
        "vllm_arguments",
    ),
}
PLACEMENT_KEYS = ("placement", "devices")
RESERVED_VLLM_ARGUMENTS = {
    "model": "model.path",
    "dtype": "trainer.dtype",
    "seed": "run.seed",
    "tensor_parallel_size": "rollout.tp",
    "gpu_memory_utilization": "rollout.memory_fraction",
    "enforce_eager": "rollout.eager",
    "enable_sleep_mode": "rollout.placement",
    "max_model_len": "data.max_prompt_tokens, and rollout.max_new_tokens or agent.max_tokens",
    "data_parallel_size": None,
    "distributed_executor_backend": None,
    "logprobs_mode": None,
    "master_addr": None,
    "master_port": None,
    "nnodes": "rollout.tp",
    "node_rank": None,
    "pipeline_parallel_size": None,
    "weight_transfer_config": None,
    "worker_extension_cls": None,
}


class Rollout(Section):
    engine: Literal["builtin", "vllm"] = "builtin"
    """The sampler. `builtin` needs a whole model on each device."""
    prompts_per_step: PositiveInt = 8
    """The number of prompts in a step."""
    samples_per_prompt: PositiveInt = 8
    """The number of answers to each prompt, which is the size of a group."""
    max_new_tokens: PositiveInt = 256
    """The longest answer, or turn of an agent, its stop token included."""
    stop: list[Text] = []
    """An answer also ends with the token that completes one of these strings, and keeps it."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, in the sampler and in the trainer."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that hold this much probability, after `top_k`."""
    max_staleness: NonNegativeInt = 0
    """A trained token may be this many policy versions old. Above 0, rollout is asynchronous."""
    cache_gib: PositiveFloat = 2.0
    """Limits the built-in sampler's KV cache on each device, cached prefixes included."""
    keep_resident: bool = True
    """Where a device has room, the built-in sampler keeps its memory and graphs between steps."""
    tp: PositiveInt = 1
    """The tensor parallelism of vLLM. The sampler's devices form replicas of this size."""
    expert_parallel: bool = False
    """Each device of a vLLM replica holds some of the experts whole, and not a slice of each."""
    placement: Literal["colocated", "split"] = "colocated"
    """The sampler takes turns with the trainer on all devices, or has devices of its own."""
    devices: PositiveInt | None = None
    """Under `split`, how many of the cluster's devices sample; by default half."""
    memory_fraction: Annotated[float, Field(gt=0, le=1)] = 0.6
    """The share of each device's memory that vLLM takes while awake, its weights included."""
    eager: bool = False
    """vLLM neither compiles nor captures graphs: it starts sooner, and samples more slowly."""
    per_sample_seeds: bool = True
    """If false, vLLM draws a whole batch's noise at once, so samples depend on their batch."""
    keep_stale_cache: bool = False
    """Under `split`, vLLM's running samples keep the KV cache that older weights computed."""
    merge_lora: bool = False
    """Send vLLM merged weights, even where it could take the LoRA adapter alone."""
    vllm_arguments: dict[str, JsonValue] = {}
    """Further engine arguments, passed as they are. Their meaning is your vLLM version's."""

    @property
    def has_cutoff(self) -> bool:
        return bool(self.top_k) or self.top_p < 1

    @model_validator(mode="before")
    @classmethod
    def _read_vllms_spelling(cls, keys: Any) -> Any:
        """Takes vLLM's own argument for `expert_parallel`, which the plan and the sync follow."""
        arguments = keys.get("vllm_arguments") if isinstance(keys, dict) else None
        if not isinstance(arguments, dict) or keys.get("tp", 1) == 1:
            return keys
        others = dict(arguments)
        if (value := others.pop("enable_expert_parallel", None)) is None:
            return keys
        if keys.get("expert_parallel") and not value:
            raise ValueError("'vllm_arguments' turns off what 'expert_parallel' turns on")
        return keys | {"expert_parallel": value, "vllm_arguments": others}

    @model_validator(mode="after")
    def _keys_suit_the_engine(self) -> Self:
        for engine, keys in ENGINE_KEYS.items():
            if engine != self.engine:
                self.refuse_changed(*keys, because=f"without rollout.engine={engine}")
        if self.placement == "colocated":
            keys = ("devices", "keep_stale_cache")
            self.refuse_changed(*keys, because="without rollout.placement=split")
        if self.tp == 1:
            self.refuse_changed("expert_parallel", because="without a rollout.tp of 2 or more")
        if not self.max_staleness:
            self.refuse_changed("keep_stale_cache", because="without rollout.max_staleness")
        for name in sorted(self.vllm_arguments.keys() & RESERVED_VLLM_ARGUMENTS.keys()):
            key = RESERVED_VLLM_ARGUMENTS[name]
            reason = f"set {key}" if key else "Galley's sampler depends on its value"
            raise ValueError(f"'vllm_arguments' cannot hold '{name}': {reason}")
        return self

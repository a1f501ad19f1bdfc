"""Rehearses a recipe on one host in its real layout: it trains, saves, resumes and exports."""

import os
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from galley.algorithms.registry import run_builtin
from galley.errors import InputError, RunError, suggest
from galley.model.source import SourceModel
from galley.model.tokenizer import read_template
from galley.ops.verify import dialogue
from galley.ops.verify.reference import plain_model
from galley.ops.verify.scaled_down import scaled_down, without_ray, without_vllm
from galley.plan.layout import describe_layout
from galley.plan.placement import Placement
from galley.platform import PLATFORMS, Platform
from galley.recipe import Recipe, schema
from galley.recipe.agent import Agent
from galley.recipe.algorithms import DynamicSampling
from galley.recipe.data import Data
from galley.recipe.logging import Logging
from galley.recipe.reward import Reward
from galley.recipe.validation import Validation
from galley.rewards.pool import RewardPool
from galley.run.display import Display
from galley.run.folder import RunFolder
from galley.run.python_inputs import PythonInputs
from galley.run.training_run import TrainingRun
from galley.session import Session
from galley.tools.toolbox import open_toolbox

STEPS_BEFORE_RESUMING, STEPS = 2, 3
NEW_TOKENS, EPISODE_TOKENS, MAX_SAMPLES = 6, 48, 4
MAX_SUBSTITUTED_REPLICAS = 2
PLATFORM_VARIABLE = "GALLEY_REHEARSAL_PLATFORM"


class _Rehearsal(Session):
    """A session that stays on this host, whatever clusters are running."""

    def __init__(self, recipe: Recipe, platform: Platform) -> None:
        self._run = TrainingRun(recipe, PythonInputs(), rehearse_on=platform)


def rehearse(recipe: Recipe) -> list[dict[str, float]]:
    """Runs a scaled-down copy of the recipe, and returns the metrics of its steps."""
    platform = _rehearsal_platform()
    small = _with_what_is_installed(scaled_down(recipe, keep_ranks=False), platform)
    if not platform.holds(small.cluster.devices):
        raise InputError(
            f"The rehearsal needs {small.cluster.devices} devices on this host, which has "
            f"{platform.device_count()} of {platform.name}. Unset {PLATFORM_VARIABLE} for the CPU."
        )
    for reward in recipe.rewards:  # they are not called, but they must load
        RewardPool(reward).close()
    with open_toolbox(recipe.agent):  # and so must the agent's code and servers
        pass
    if recipe.data.chat_template:
        read_template(Path(recipe.data.chat_template))
    with TemporaryDirectory(prefix="galley-rehearsal-") as scratch:
        for steps in (STEPS_BEFORE_RESUMING, STEPS):
            shortened = _shortened(small, Path(scratch, "run"), steps)
            with _Rehearsal(shortened, platform) as session:
                result = run_builtin(session)
        metrics, folder = [m for m in result.metrics if m["step"]], RunFolder(result.run_dir)
        _check_metrics(metrics)
        plain_model(folder.model)
        model = SourceModel(folder.base_model)
        Display().say(_summary(recipe, shortened, platform, model, metrics))
    return metrics


def rehearsed_sampler(recipe: Recipe) -> str | None:
    """Returns the `rollout.engine` that a rehearsal uses here, or None if nothing is sampled."""
    if not recipe.algorithm.needs.rollouts:
        return None
    return _with_what_is_installed(recipe, _rehearsal_platform()).rollout.engine


def _rehearsal_platform() -> Platform:
    """Returns the CPU unless another is named, so that a rehearsal takes nobody's devices."""
    name = os.environ.get(PLATFORM_VARIABLE) or "cpu"
    if name not in PLATFORMS:
        raise InputError(f"{PLATFORM_VARIABLE}={name} is not supported. {suggest(name, PLATFORMS)}")
    return type(PLATFORMS[name])()


def _why_not_vllm(platform: Platform) -> str | None:
    return platform.vllm_problem() or (None if find_spec("vllm") else "it is not installed")


def _with_what_is_installed(recipe: Recipe, platform: Platform) -> Recipe:
    if recipe.rollout.engine == "vllm" and _why_not_vllm(platform):
        recipe = without_vllm(recipe, MAX_SUBSTITUTED_REPLICAS)
    return recipe if find_spec("ray") else without_ray(recipe)


def _shortened(recipe: Recipe, folder: Path, steps: int) -> Recipe:
    algorithm = recipe.algorithm
    rows = 2 * Placement.of(recipe).trainer_devices // recipe.trainer.replica_size
    changes: dict[str, Any] = {
        "data": Data(train="first_digit", max_prompt_tokens=64),
        "validation": _shortened_validation(recipe),
        "run": schema.Run(dir=str(folder), steps=steps, seed=recipe.run.seed),
        "checkpoint": schema.Checkpoint(background=recipe.checkpoint.background),
        "logging": Logging(),
    }
    keys = dict(algorithm)
    oversampling = keys.get("dynamic_sampling")
    eased = {
        "rows_per_step": rows,
        # These would leave a few short, cut-off answers with a hashed reward no gradient at all.
        "mask_overlong": False,
        "overlong_tokens": min(keys.get("overlong_tokens", 0), 2),
        "critic_warmup_steps": 0,
        "dynamic_sampling": oversampling and DynamicSampling(max_rounds=oversampling.max_rounds),
    }
    changes["algorithm"] = algorithm.model_copy(update={k: eased[k] for k in eased if k in keys})
    if algorithm.needs.rollouts:
        rollout = {
            "prompts_per_step": rows * keys["minibatches"],
            "samples_per_prompt": min(recipe.rollout.samples_per_prompt, MAX_SAMPLES),
            "max_new_tokens": NEW_TOKENS,
        }
        changes["reward"] = Reward(function="hashed")
        changes["rollout"] = recipe.rollout.model_copy(update=rollout)
    if recipe.agent.is_set:
        environment = f"{dialogue.__file__}:{dialogue.Dialogue.__name__}"
        changes["agent"] = Agent(environment=environment, max_tokens=EPISODE_TOKENS)
    return recipe.model_copy(update=changes)


def _shortened_validation(recipe: Recipe) -> Validation:
    sizes = (each.rollout.samples_per_prompt for each in recipe.for_validation.values())
    samples = min(max(sizes, default=1), MAX_SAMPLES)
    kept = recipe.validation.model_dump(include={"temperature", "top_k", "top_p"})
    return Validation(rows=4, samples=samples, **kept)


def _check_metrics(metrics: list[dict[str, float]]) -> None:
    for step in metrics:
        if not step["train/grad_norm"] > 0:
            raise RunError(f"The rehearsal failed: step {step['step']} had no gradient.")
        if step.get("train/mismatch_alarm"):
            raise RunError(
                f"The rehearsal failed: sampler and trainer disagree at step {step['step']}."
            )


def _replicas(recipe: Recipe) -> str:
    placement, rollout = Placement.of(recipe), recipe.rollout
    text = f"{len(placement.replicas)} x TP{rollout.tp}"
    if rollout.expert_parallel:
        text += " with expert parallelism"
    if placement.followers:
        text += f", each as {placement.replica_nodes} nodes"
    return f"{text}, {rollout.placement}"


def _summary(
    recipe: Recipe,
    small: Recipe,
    platform: Platform,
    model: SourceModel,
    metrics: list[dict[str, float]],
) -> str:
    devices, rollout, algorithm = (
        Placement.of(small).trainer_devices,
        small.rollout,
        small.algorithm,
    )
    dtype = str(platform.compute_dtype(recipe.trainer.dtype)).removeprefix("torch.")
    real = [
        f"{algorithm.name.upper()} and the optimizer",
        f"{describe_layout(small.trainer, devices)}, on {devices} rank{'s' * (devices > 1)}",
        f"{STEPS} steps, a save and a resume, and an export that transformers loads",
    ]
    substituted = [
        f"this host's CPU in {dtype}, with portable kernels, for the devices"
        if platform.name == "cpu"
        else f"this host's {platform.device_name()} in {dtype}, for the cluster's devices",
        f"random weights for {recipe.model.path}: {model.describe()}",
        "a generated task and chat template, for "
        f"{', '.join(source.name for source in recipe.data.sources)}",
    ]
    if (ranks := Placement.of(recipe).trainer_devices) != devices:
        layout = f"{describe_layout(recipe.trainer, ranks)}, on {ranks} ranks"
        if recipe.rollout.engine == "vllm":
            layout += f", and vLLM ({_replicas(recipe)})"
        substituted.append(f"a smaller layout for {layout}")
    if small.lora.is_set:
        real.append(f"a LoRA adapter of rank {small.lora.rank}")
    if recipe.lora.path:
        substituted.append(f"a new adapter for {recipe.lora.path}, whose shapes were checked")
    if recipe.trainer.routing_replay:
        real.append("routing replay")
    if teacher := recipe.for_teacher:
        real.append(f"the teacher's layout, {describe_layout(teacher.trainer, devices)}")
        substituted.append(f"random weights and the policy's tokenizer for {teacher.model.path}")
    if small.cluster.launcher == "ray":
        real.append("Ray, as a private cluster of one node")
    elif recipe.cluster.launcher == "ray":
        substituted.append("local processes for Ray, which is not installed")
    if recipe.rollout.engine != rollout.engine:
        substituted.append(f"the built-in sampler for vLLM: {_why_not_vllm(platform)}")
    if not algorithm.needs.rollouts:
        substituted.append(f"{small.rows_per_step} rows a step")
    else:
        error = max(step.get("train/max_logprob_error", 0) for step in metrics)
        sampler = "vLLM" if rollout.engine == "vllm" else "the built-in sampler"
        sampler += f" ({_replicas(small)})" if Placement.of(small).replicas else ""
        real.append(f"{sampler} on synced weights: log-probabilities within {error:.1e}")
        if rollout.max_staleness:
            oldest = max(step["train/max_staleness"] for step in metrics)
            real.append(f"asynchronous rollout, which trained tokens of staleness up to {oldest}")
        batch = f"{rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples"
        if recipe.reward != small.reward:
            substituted.append(f"a hashed reward for {recipe.reward.function or 'the agent'}")
        if recipe.agent.is_set:
            substituted.append("a dialogue of two turns for the agent, whose code was only loaded")
        substituted.append(f"{batch} of {NEW_TOKENS} tokens a step")
    before, now = (
        each.model_dump(exclude={"teacher_trim"}) for each in (recipe.algorithm, algorithm)
    )
    eased = {key: value for key, value in now.items() if value != before[key]}
    substituted += [
        f"algorithm.{key}={value}" for key, value in eased.items() if key != "rows_per_step"
    ]
    return "\n  ".join(["\nThe rehearsal passed.\nReal:", *real]) + "\n  ".join(
        ["\nSubstituted:", *substituted]
    )

"""A recipe's whole life on a CPU, at its real layout: steps, sync, save, resume and export."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from galley.errors import RunError
from galley.model.source import SourceModel
from galley.plan.layout import describe_layout
from galley.platform.cpu import CpuPlatform
from galley.recipe import Recipe, schema
from galley.run.display import Display
from galley.run.folder import RunFolder
from galley.run.journal import read_journal
from galley.run.loop import run_training
from galley.verify.reference import plain_model
from galley.verify.stand_in import stand_in

STEPS_BEFORE_RESUMING, STEPS = 2, 3
NEW_TOKENS, MOST_SAMPLES = 6, 4


def varied_reward(response: str, row: Mapping[str, Any]) -> float:
    """Random weights earn nothing on a real task, and would then have no gradient."""
    return zlib.crc32(response.encode()) / 2**32


def rehearse(recipe: Recipe) -> None:
    small = stand_in(recipe)
    with TemporaryDirectory(prefix="galley-rehearsal-") as scratch, Display() as display:
        for steps in (STEPS_BEFORE_RESUMING, STEPS):
            shortened = _shortened(small, Path(scratch, "run"), steps)
            with RunFolder.claim(shortened, fresh=False) as folder:
                run_training(shortened, folder, display, CpuPlatform())
        metrics = [step for step in read_journal(folder.metrics_file) if step["step"]]
        _judge(metrics)
        plain_model(folder.model)
        display.say(_account(recipe, shortened, SourceModel(folder.base_model), metrics))


def _shortened(recipe: Recipe, folder: Path, steps: int) -> Recipe:
    replicas = recipe.cluster.devices // recipe.trainer.replica_size
    rollout = {
        "prompts_per_step": 2 * replicas * recipe.algorithm.minibatches,
        "samples_per_prompt": min(recipe.rollout.samples_per_prompt, MOST_SAMPLES),
        "max_new_tokens": NEW_TOKENS,
    }
    return recipe.model_copy(
        update={
            "data": schema.Data(train="first_digit", max_prompt_tokens=64),
            "reward": schema.Reward(function=f"{Path(__file__).resolve()}:varied_reward"),
            "rollout": recipe.rollout.model_copy(update=rollout),
            "validation": schema.Validation(rows=4),
            "run": schema.Run(dir=str(folder), steps=steps, seed=recipe.run.seed),
            "checkpoint": schema.Checkpoint(),
            "logging": schema.Logging(),
        }
    )


def _judge(metrics: list[dict[str, float]]) -> None:
    for step in metrics:
        if not step["train/grad_norm"] > 0:
            raise RunError(f"The rehearsal failed: step {step['step']} had no gradient.")
        if step["train/mismatch_alarm"]:
            raise RunError(
                f"The rehearsal failed: sampler and trainer disagree at step {step['step']}."
            )


def _account(
    recipe: Recipe, small: Recipe, model: SourceModel, metrics: list[dict[str, float]]
) -> str:
    devices, rollout = recipe.cluster.devices, small.rollout
    dtype = str(CpuPlatform().compute_dtype(recipe.trainer.dtype)).removeprefix("torch.")
    batch = f"{rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples"
    error = max(step["train/max_logprob_error"] for step in metrics)
    return f"""
The rehearsal passed.
Real:
  {recipe.algorithm.name.upper()} and the optimizer, with the recipe's settings
  {describe_layout(recipe.trainer, devices)}, on {devices} rank{"s" * (devices > 1)}
  {STEPS} steps, a save and a resume, and an export that transformers loads
  the built-in sampler on the trainer's weights: log-probabilities within {error:.1e}
Substituted:
  this host's CPU in {dtype}, with portable kernels, for the devices
  random weights for {recipe.model.path}: {model.describe()}
  a generated task and a hashed reward, for {recipe.data.train} and {recipe.reward.function}
  {batch} of {NEW_TOKENS} tokens a step"""

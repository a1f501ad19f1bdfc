"""Times Galley on one workload, in a process of its own, through the public API."""

import json
import sys
from pathlib import Path
from statistics import mean
from types import ModuleType

import torch

import galley
import shop
from galley.recipe import Recipe
from workloads import (
    EPISODE_TOKENS,
    LEARNING_RATE,
    MAX_PROMPT_TOKENS,
    SAME_BLAS,
    TURNS,
    WORKLOADS,
    write_result,
)


def tools_key(module: ModuleType) -> str:
    return json.dumps([f"{module.__file__}:{tool.__name__}" for tool in shop.TOOLS])


def recipe_of(name: str, model: str, folder: Path, *more: str) -> Recipe:
    workload = WORKLOADS[name]
    prompts = folder / "prompts.jsonl"
    overrides = {
        "model.path": model,
        "data.train": prompts,
        "data.validation": "null",
        "data.shuffle": "false",
        "reward.function": "hashed",
        "rollout.prompts_per_step": workload.prompts,
        "rollout.samples_per_prompt": workload.samples,
        "rollout.max_new_tokens": workload.new_tokens,
        "rollout.temperature": workload.temperature,
        "trainer.tokens_per_microbatch": workload.galley_microbatch_tokens,
        "optimizer.lr": LEARNING_RATE,
        "checkpoint.every": "null",
        "run.steps": len(prompts.read_text().splitlines()) // workload.prompts,
        "run.dir": folder / "galley",
    }
    if workload.has_tools:
        overrides |= {
            "data.max_prompt_tokens": MAX_PROMPT_TOKENS,
            "agent.tools": tools_key(shop),
            "agent.max_turns": TURNS,
            "agent.max_tokens": EPISODE_TOKENS,
        }
    keys = [*(f"{key}={value}" for key, value in overrides.items()), *more]
    return galley.load_recipe("smollm2/quickstart", keys)


def main(name: str, model: str, folder: Path, *more: str) -> None:
    torch.backends.mkldnn.enabled = SAME_BLAS not in more
    recipe = recipe_of(name, model, folder, *(key for key in more if key != SAME_BLAS))
    steps, rollout = galley.train(recipe).metrics, recipe.rollout
    if any(step["train/skipped_groups"] for step in steps):
        raise RuntimeError("A group was skipped, so the comparison would be unfair.")
    sampled = sum(step["train/sampled_tokens"] for step in steps) / len(steps)
    episodes = rollout.prompts_per_step * rollout.samples_per_prompt
    write_result(
        folder / "result.json",
        [step["time/step"] for step in steps],
        sampled,
        turns=mean(step.get("train/turns", 1) for step in steps),
        tool_errors=episodes * sum(step.get("train/tool_errors", 0) for step in steps),
    )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), *sys.argv[4:])

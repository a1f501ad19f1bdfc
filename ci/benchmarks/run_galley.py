"""Times Galley on one workload, in a process of its own, through the public API."""

import sys
from pathlib import Path

import galley
from workloads import LEARNING_RATE, WORKLOADS, write_result


def main(name: str, model: str, folder: Path, *more: str) -> None:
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
        "trainer.tokens_per_microbatch": workload.galley_microbatch_tokens,
        "optimizer.lr": LEARNING_RATE,
        "checkpoint.every": "null",
        "run.steps": len(prompts.read_text().splitlines()) // workload.prompts,
        "run.dir": folder / "galley",
    }
    keys = [*(f"{key}={value}" for key, value in overrides.items()), *more]
    steps = galley.train(galley.load_recipe("smollm2/quickstart", keys)).metrics
    if any(step["train/skipped_groups"] for step in steps):
        raise RuntimeError("A group was skipped, so the comparison would be unfair.")
    sampled = sum(step["train/sampled_tokens"] for step in steps) / len(steps)
    write_result(folder / "result.json", [step["time/step"] for step in steps], sampled)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), *sys.argv[4:])

"""Times TRL's GRPOTrainer on one workload, in a process of its own."""

import sys
import time
from pathlib import Path
from statistics import mean
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template

from galley.rewards import hashed
from shop import TOOLS
from workloads import EPISODE_TOKENS, LEARNING_RATE, PAGED_CACHE, TURNS, WORKLOADS, write_result

# Each episode has its tokens after the prompt, and its turns.
LENGTHS: list[int] = []
TURN_COUNTS: list[int] = []


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def reward(
    completions: list[list[dict[str, str]]], completion_ids: list[list[int]], **columns: Any
) -> list[float]:
    LENGTHS.extend(map(len, completion_ids))
    TURN_COUNTS.extend(sum(m["role"] == "assistant" for m in episode) for episode in completions)
    return [hashed(messages[-1]["content"], {}) for messages in completions]


def main(
    name: str, model: str, folder: Path, microbatch: int, generation: str, experts: str | None
) -> None:
    workload = WORKLOADS[name]
    rows = Dataset.from_json(str(folder / "prompts.jsonl"), cache_dir=str(folder / "cache"))
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        learning_rate=LEARNING_RATE,
        beta=0.0,
        router_aux_loss_coef=0.0,
        num_generations=workload.samples,
        temperature=workload.temperature,
        max_completion_length=EPISODE_TOKENS if workload.has_tools else workload.new_tokens,
        max_tool_calling_iterations=TURNS - 1,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=workload.prompts * workload.samples // microbatch,
        use_transformers_continuous_batching=generation == "generate_batch",
        transformers_continuous_batching_config=PAGED_CACHE,
        max_steps=len(rows) // workload.prompts,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    policy = AutoModelForCausalLM.from_pretrained(
        model, dtype="float32", experts_implementation=experts
    )
    tokenizer, timer = AutoTokenizer.from_pretrained(model, padding_side="left"), StepTimer()
    if tools := list(TOOLS) if workload.has_tools else None:
        tokenizer.response_template = qwen3_template  # TRL's parser of JSON calls
    trainer = GRPOTrainer(
        policy, reward, config, rows, processing_class=tokenizer, callbacks=[timer], tools=tools
    )
    trainer.train()
    steps = [step for step in trainer.state.log_history if "reward" in step]
    if any(step["frac_reward_zero_std"] for step in steps):
        raise RuntimeError("A group's rewards were all equal, so Galley could have skipped it.")
    episodes = workload.prompts * workload.samples
    sampled = episodes * mean(step["completions/mean_length"] for step in steps)
    errors = (s["tools/call_frequency"] * s["tools/failure_frequency"] for s in steps if tools)
    write_result(
        folder / "result.json",
        timer.seconds,
        sampled,
        turns=mean(TURN_COUNTS),
        tool_errors=episodes * sum(errors),
        inserted=episodes * mean(LENGTHS) - sampled,
    )


if __name__ == "__main__":
    name, model, folder, microbatch, generation, experts = sys.argv[1:]
    main(
        name,
        model,
        Path(folder),
        int(microbatch),
        generation,
        None if experts == "None" else experts,
    )

"""Times TRL's GRPOTrainer on one workload, in a process of its own."""

import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from galley.rewards import hashed
from workloads import LEARNING_RATE, PAGED_CACHE, WORKLOADS, write_result

SAMPLED: list[int] = []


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
    SAMPLED.extend(map(len, completion_ids))
    return [hashed(messages[0]["content"], {}) for messages in completions]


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
        max_completion_length=workload.new_tokens,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=workload.prompts * workload.samples // microbatch,
        use_transformers_continuous_batching=generation == "generate_batch",
        transformers_continuous_batching_config=PAGED_CACHE,
        max_steps=len(rows) // workload.prompts,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    policy = AutoModelForCausalLM.from_pretrained(
        model, dtype="float32", experts_implementation=experts
    )
    tokenizer, timer = AutoTokenizer.from_pretrained(model, padding_side="left"), StepTimer()
    GRPOTrainer(policy, reward, config, rows, processing_class=tokenizer, callbacks=[timer]).train()
    write_result(folder / "result.json", timer.seconds, sum(SAMPLED) / config.max_steps)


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

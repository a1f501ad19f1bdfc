"""Times TRL's GRPOTrainer on one workload, in a process of its own."""

import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from galley.rewards import hashed
from workloads import LEARNING_RATE, MODEL, WORKLOADS, write_result


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def reward(completions: list[list[dict[str, str]]], **columns: Any) -> list[float]:
    return [hashed(messages[0]["content"], {}) for messages in completions]


def main(name: str, folder: Path, microbatch: int, generation: str) -> None:
    workload = WORKLOADS[name]
    rows = Dataset.from_json(str(folder / "prompts.jsonl"), cache_dir=str(folder / "cache"))
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        learning_rate=LEARNING_RATE,
        beta=0.0,
        num_generations=workload.samples,
        max_completion_length=workload.new_tokens,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=workload.prompts * workload.samples // microbatch,
        use_transformers_continuous_batching=generation == "generate_batch",
        # Left alone, the paged cache takes most of the host's memory.
        transformers_continuous_batching_config={"num_blocks": 96, "max_batch_tokens": 1024},
        max_steps=len(rows) // workload.prompts,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    timer = StepTimer()
    GRPOTrainer(MODEL, reward, config, train_dataset=rows, callbacks=[timer]).train()
    write_result(folder / "result.json", timer.seconds)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4])

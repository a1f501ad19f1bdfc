"""Times generation alone, by Galley's sampler or by transformers, in a process of its own."""

import atexit
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from galley.cluster.group import WorkerGroup
from galley.cluster.in_process import InProcessPool
from galley.model.source import SourceModel
from galley.platform import detect_platform
from galley.recipe import schema
from galley.recipe.rollout import Rollout
from galley.sampler.base import SamplingParams
from galley.sampler.builtin.sampler import BuiltinSampler
from galley.trainer.spec import TrainerSpec
from galley.trainer.trainer import Trainer
from workloads import PAGED_CACHE, WORKLOADS, Workload, write_result

Generate = Callable[[list[list[int]]], int]
"""From prompts to the count of sampled tokens."""


def galley_sampler(model: str, workload: Workload, stop: int) -> Generate:
    workers = WorkerGroup(InProcessPool(detect_platform()))
    trainer = Trainer(
        workers, "policy", TrainerSpec(SourceModel.open(model), schema.Trainer(), None)
    )
    sampler = BuiltinSampler(workers, trainer, Rollout().cache_gib)
    atexit.register(sampler.close)
    sampler.load_weights(0)
    sampling = SamplingParams(workload.new_tokens, frozenset([stop]))

    def generate(prompts: list[list[int]]) -> int:
        trajectories = sampler.generate(prompts, sampling, workload.samples)
        return sum(len(trajectory.response) for trajectory in trajectories)

    return generate


def transformers_sampler(model: str, workload: Workload, stop: int, mode: str) -> Generate:
    policy = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    config = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=workload.new_tokens,
        eos_token_id=stop,
        pad_token_id=stop,
    )

    @torch.inference_mode()
    def generate(prompts: list[list[int]]) -> int:
        rows = [prompt for prompt in prompts for _ in range(workload.samples)]
        if mode == "generate_batch":
            paging = ContinuousBatchingConfig(**PAGED_CACHE)
            outputs = policy.generate_batch(rows, config, paging, progress_bar=False)
            return sum(len(output.generated_tokens) for output in outputs.values())
        batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
        answers = policy.generate(**batch, generation_config=config)[
            :, batch["input_ids"].shape[1] :
        ]
        return int(((answers != stop).sum(1) + (answers == stop).any(1)).sum())

    return generate


def main(name: str, model: str, folder: Path, mode: str) -> None:
    workload, tokenizer = WORKLOADS[name], AutoTokenizer.from_pretrained(model)
    chats = [json.loads(line)["prompt"] for line in (folder / "prompts.jsonl").open()]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    stop = tokenizer.eos_token_id
    generate = (
        galley_sampler(model, workload, stop)
        if mode == "galley"
        else transformers_sampler(model, workload, stop, mode)
    )
    seconds, sampled = [], 0
    for start in range(0, len(prompts), workload.prompts):
        started = time.perf_counter()
        sampled += generate(prompts[start : start + workload.prompts])
        seconds.append(time.perf_counter() - started)
    write_result(folder / "result.json", seconds, sampled / len(seconds))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])

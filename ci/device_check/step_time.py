"""Times a GRPO step of a model with Qwen3-0.6B's dimensions and random weights.

The same step is then timed in plain transformers.
"""

import json
import os
import random
import string
from pathlib import Path
from statistics import median

import torch
from plain_step import plain_step_seconds

import galley
from galley.platform import detect_platform
from galley.run.inputs import open_source

# Prompts, samples of each, and tokens of a prompt and of an answer.
BATCH, STAND_IN_BATCH = (16, 8, 256), (2, 2, 8)
STEPS, PLAIN_STEPS = 4, 3
MICROBATCH_TOKENS = 16384


def time_a_step(scratch: Path) -> str:
    is_stand_in = "GALLEY_STAND_IN" in os.environ
    prompts, samples, tokens = STAND_IN_BATCH if is_stand_in else BATCH
    letters, data = random.Random(0), scratch / "prompts.jsonl"
    texts = ("".join(letters.choices(string.ascii_lowercase, k=tokens)) for _ in range(128))
    data.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    keys = [
        f"model.trim={'{params: 600K}' if is_stand_in else '{layers: 28, params: null}'}",
        f"data={{train: {data}, validation: null}}",
        "reward.function=hashed",
        f"rollout={{prompts_per_step: {prompts}, samples_per_prompt: {samples}}}",
        f"rollout.max_new_tokens={tokens}",
        "rollout.cache_gib=8",
        f"trainer.tokens_per_microbatch={MICROBATCH_TOKENS}",
        "optimizer.lr=1e-6",
        "checkpoint.every=null",
        f"run={{steps: {STEPS}, dir: {scratch}/run}}",
    ]
    recipe = galley.load_recipe("qwen3/tiny", keys)
    _, *steps = galley.train(recipe).metrics  # the first warms up

    def typical(name: str) -> float:
        return median(step[name] for step in steps)

    figures = (
        f"{typical('time/step'):.2f} s, of which rollout {typical('time/rollout'):.2f} s; "
        f"responses of {typical('train/response_tokens'):.0f} tokens; "
        f"{typical('speed/tokens_per_second_per_device'):,.0f} tokens/s; "
        f"MFU {typical('speed/mfu'):.1%}; {typical('memory/peak_gib'):.1f} GiB"
    )
    print(figures)  # so that a failure of the baseline does not lose them

    source, platform = open_source(recipe, scratch / "model"), detect_platform()
    platform.release_memory()
    prompt_ids = torch.randint(256, (prompts, tokens)).repeat_interleave(samples, 0)
    prompt_ids = prompt_ids.to(platform.claim_device(0, 1))
    _, *plain = plain_step_seconds(
        source.folder, prompt_ids, tokens, MICROBATCH_TOKENS, PLAIN_STEPS
    )
    ratio = median(plain) / typical("time/step")
    figures += f"; {ratio:.1f}x as fast as plain transformers, at {median(plain):.2f} s"
    print(figures)
    if is_stand_in:
        return "a small model, whose time says nothing of a device"
    batch = f"{prompts} x {samples} samples of {tokens} + {tokens} tokens"
    return f"Qwen3-0.6B's shape, {batch}: {figures}"

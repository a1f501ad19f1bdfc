"""The least time that a step's matrix products could take on this machine."""

import time

import torch
from transformers import AutoTokenizer

from galley.model.source import SourceModel
from galley.plan.dimensions import Dimensions
from workloads import chats

PASSES = 4  # one forward pass to generate; training costs three


def peak_flops() -> float:
    size = 2048
    left, right, product = torch.randn(3, size, size)
    times = []
    for _ in range(20):
        started = time.perf_counter()
        torch.mm(left, right, out=product)
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def step_flops(model: str, questions: list[str], steps: int, sampled_tokens: float) -> float:
    """Each prompt counts once, and the head only where a token is sampled."""
    source, tokenizer = SourceModel.open(model), AutoTokenizer.from_pretrained(model)
    sizes = Dimensions.of(source.family, source.text_config)
    prompts = tokenizer.apply_chat_template(chats(questions), add_generation_prompt=True)
    tokens = sum(map(len, prompts["input_ids"])) / steps + sampled_tokens
    return PASSES * 2 * (sizes.active_weights * tokens + sizes.embedding * sampled_tokens)

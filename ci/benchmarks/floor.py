"""The least time that a step's matrix products could take on this machine."""

import time

import torch
from transformers import AutoConfig, AutoTokenizer

from galley.family import decoder_tensors
from galley.family.tensors import count_parameters
from workloads import MODEL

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


def step_flops(questions: list[str], steps: int, sampled_tokens: float) -> float:
    """Each prompt counts once, and the head only where a token is sampled."""
    config, tokenizer = AutoConfig.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    head = config.vocab_size * config.hidden_size
    body = count_parameters(decoder_tensors(config.to_dict())) - head
    tokens = sum(map(len, prompts)) / steps + sampled_tokens
    return PASSES * 2 * (body * tokens + head * sampled_tokens)

"""Times a GRPO step in plain transformers, as the baseline for Galley's."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from galley.exhaustion import OUT_OF_MEMORY


def plain_step_seconds(
    folder: Path, prompts: Tensor, new_tokens: int, microbatch_tokens: int, steps: int
) -> list[float]:
    """Samples a response to each row of `prompts` with `generate`, and trains on all of them.

    The micro-batch is halved until it fits the device.
    """
    samples_at_once = max(microbatch_tokens // (prompts.shape[1] + new_tokens), 1)
    while True:
        try:
            return _timed_steps(folder, prompts, new_tokens, samples_at_once, steps)
        except RuntimeError as error:
            if samples_at_once == 1 or not OUT_OF_MEMORY.search(str(error)):
                raise
        samples_at_once //= 2
        print(f"Plain transformers ran out of memory, and now takes {samples_at_once} at once.")


def _timed_steps(
    folder: Path, prompts: Tensor, new_tokens: int, samples_at_once: int, steps: int
) -> list[float]:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(prompts.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        sequences = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            max_new_tokens=new_tokens,
        )
        for batch in sequences.split(samples_at_once):
            loss = _policy_loss(model, batch, prompts.shape[1])
            torch.autograd.backward(loss / len(sequences))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    return seconds


def _policy_loss(model: Any, sequences: Tensor, prompt_tokens: int) -> Tensor:
    """Sums the samples' losses under random advantages, which cost as much as real ones."""
    responses = sequences[:, prompt_tokens:]
    logits = model(sequences[:, :-1], logits_to_keep=responses.shape[1], use_cache=False).logits
    log_probs = logits.log_softmax(-1).gather(2, responses[..., None])[..., 0].float()
    advantages = torch.randn(len(sequences), device=sequences.device)
    loss: Tensor = -(advantages * log_probs.mean(1)).sum()
    return loss

"""Declares the dense Qwen3 models."""

from functools import partial
from pathlib import Path

from galley.family import ModelFamily, Renderer, Trimming, decoder_tensors
from galley_qwen3.published import PUBLISHED

FAMILY = ModelFamily(
    name="qwen3",
    architectures=("Qwen3ForCausalLM",),
    published=PUBLISHED,
    tensors=partial(decoder_tensors, qk_norm=True),
    renderer=Renderer(template_arguments=("enable_thinking",)),
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
    trimming=Trimming(widths={"hidden_size": 32, "intermediate_size": 16, "head_dim": 8}),
    recipes=Path(__file__).parent / "recipes",
    default_recipes=("grpo-qwen3-0.6b-1n1d-fsdp", "tiny"),
)

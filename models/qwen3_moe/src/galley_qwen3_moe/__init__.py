"""Declares Qwen3's mixture-of-experts models."""

from pathlib import Path

from galley.family import ModelFamily, Renderer, Trimming
from galley_qwen3_moe.published import PUBLISHED
from galley_qwen3_moe.quirks import ascend
from galley_qwen3_moe.weights import WEIGHTS, tensors

FAMILY = ModelFamily(
    name="qwen3_moe",
    architectures=("Qwen3MoeForCausalLM",),
    published=PUBLISHED,
    tensors=tensors,
    layers={"Qwen3MoeSparseMoeBlock": "galley_qwen3_moe.layers:sparse_experts"},
    weights=WEIGHTS,
    renderer=Renderer(template_arguments=("enable_thinking",)),
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
    quirks=ascend.QUIRKS,
    trimming=Trimming(
        widths={"hidden_size": 32, "moe_intermediate_size": 16, "head_dim": 8},
        ffn_width="moe_intermediate_size",
    ),
    recipes=Path(__file__).parent / "recipes",
    default_recipes=("grpo-qwen3-30b-a3b-2n8d-megatron-tp2ep8", "tiny"),
)

"""Declares SmolLM2, a Llama-like model whose real weights a laptop can train."""

from pathlib import Path

from galley.family import ModelFamily, Trimming, decoder_tensors

RECIPES = Path(__file__).parent / "recipes"
SMOLLM2_135M = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "rope_theta": 100000,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}

FAMILY = ModelFamily(
    name="smollm2",
    architectures=("LlamaForCausalLM",),
    published={"HuggingFaceTB/SmolLM2-135M-Instruct": SMOLLM2_135M},
    tensors=decoder_tensors,
    tools_template=RECIPES / "tools.jinja",
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
    trimming=Trimming(widths={"hidden_size": 72, "intermediate_size": 16, "head_dim": 8}),
    recipes=RECIPES,
    default_recipes=("quickstart",),
)

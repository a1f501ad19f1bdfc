"""Holds the configs of the published models."""

from galley.family import Config


def _config(layers: int, hidden: int, ffn: int, heads: int, *, tied: bool) -> Config:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "max_window_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000,
        "rms_norm_eps": 1e-6,
        "bos_token_id": 151643,
        "eos_token_id": 151645,
    }


PUBLISHED = {
    "Qwen/Qwen3-0.6B": _config(28, 1024, 3072, 16, tied=True),
    "Qwen/Qwen3-4B": _config(36, 2560, 9728, 32, tied=True),
    "Qwen/Qwen3-8B": _config(36, 4096, 12288, 32, tied=False),
}

"""Declares the model's tensors, and how checkpoints store them."""

from galley import InputError
from galley.family import Config, TensorSpec, WeightMap, decoder_tensors, expert_count

WEIGHTS = WeightMap(
    stacks={
        "experts.gate_up_proj": ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"),
        "experts.down_proj": ("experts.{}.down_proj.weight",),
    }
)


def tensors(config: Config) -> dict[str, TensorSpec]:
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise InputError("The config mixes dense layers among the experts, which is not supported.")
    hidden, ffn = config["hidden_size"], config["moe_intermediate_size"]
    experts = expert_count(config)
    dense = decoder_tensors(config, qk_norm=True)
    table = {name: spec for name, spec in dense.items() if ".mlp." not in name}
    for layer in range(config["num_hidden_layers"]):
        mlp = f"model.layers.{layer}.mlp"
        table[f"{mlp}.gate.weight"] = TensorSpec((experts, hidden))
        table[f"{mlp}.experts.gate_up_proj"] = TensorSpec((experts, (ffn, ffn), hidden))
        table[f"{mlp}.experts.down_proj"] = TensorSpec((experts, hidden, ffn))
    return table

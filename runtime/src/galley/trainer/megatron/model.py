"""Builds this rank's stages of Megatron's GPTModel from a Hugging Face config."""

from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor
from torch.nn.functional import silu

from galley.errors import InputError
from galley.family.tensors import HEAD, QUERY_NORM, expert_count, head_dim
from galley.model.source import SourceModel
from galley.recipe.schema import Trainer
from galley.trainer.megatron.layers import MegatronLayers, RMSNorm, layer_spec


class Stage(GPTModel):  # type: ignore[misc]
    """Ends GPTModel at the hidden states, so that the head can run in chunks on scored tokens."""

    def _postprocess(self, hidden_states: Tensor, **unused: Any) -> Tensor:
        return hidden_states

    @property
    def head_weight(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        weight: Tensor = (
            self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        )
        return weight


def family_layers(source: SourceModel) -> MegatronLayers:
    describe = source.family.megatron
    layers: MegatronLayers = (
        resolve_name(describe)(source.text_config) if describe else MegatronLayers()
    )
    return layers


def transformer_config(source: SourceModel, trainer: Trainer, dtype: torch.dtype) -> Any:
    model = source.text_config
    has_window = model.get("sliding_window") and model.get("use_sliding_window", True)
    if model.get("hidden_act", "silu") != "silu" or has_window:
        raise InputError("The megatron backend needs SwiGLU, and attention with no sliding window.")
    layers = range(model["num_hidden_layers"])
    settings = {
        "num_layers": len(layers),
        "hidden_size": model["hidden_size"],
        "ffn_hidden_size": model.get("intermediate_size"),  # a model with experts may have none
        "num_attention_heads": model["num_attention_heads"],
        "num_query_groups": model["num_key_value_heads"],
        "kv_channels": head_dim(model),
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.get("rms_norm_eps", 1e-6),
        "qk_layernorm": any(f"model.layers.{n}.{QUERY_NORM}" in source.tensors for n in layers),
        "gated_linear_unit": True,
        "activation_func": silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "transformer_impl": "local",
        "perform_initialization": False,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        # Megatron then scales neither loss nor gradient: ours is normalised already.
        "calculate_per_token_loss": True,
        "tensor_model_parallel_size": trainer.tp,
        "sequence_parallel": trainer.sequence_parallel and trainer.tp > 1,
        "context_parallel_size": trainer.cp,
        "pipeline_model_parallel_size": trainer.pp,
        "virtual_pipeline_model_parallel_size": trainer.vpp if trainer.vpp > 1 else None,
        "num_layers_in_first_pipeline_stage": trainer.first_stage_layers,
        "num_layers_in_last_pipeline_stage": trainer.last_stage_layers,
        "variable_seq_lengths": trainer.vpp == 1,
        # Batched, the interleaved schedule at PP2 silently swaps activations and gradients.
        "batch_p2p_comm": trainer.vpp == 1,
        "batch_p2p_sync": False,  # it works around a fault that only old versions of torch have
        "moe_token_dispatcher_type": "alltoall",
    }
    if trainer.recompute:
        settings |= {
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": 1,
        }
    if expert_count(model):
        settings |= {
            "num_moe_experts": expert_count(model),
            "moe_ffn_hidden_size": model["moe_intermediate_size"],
            "moe_router_topk": model["num_experts_per_tok"],
            "moe_router_pre_softmax": not model.get("norm_topk_prob", False),
            "moe_router_load_balancing_type": "none",
            "expert_model_parallel_size": trainer.ep,
            "expert_tensor_parallel_size": trainer.etp,
        }
    return TransformerConfig(**{**settings, **family_layers(source).settings})


def build_stages(source: SourceModel, config: Any, device: torch.device) -> list[Stage]:
    mixers, model = family_layers(source).mixers, source.text_config
    virtual_stages = config.virtual_pipeline_model_parallel_size
    stages = []
    for virtual in range(virtual_stages) if virtual_stages else [None]:
        first = get_transformer_layer_offset(config, virtual)
        layers = range(first, first + get_num_layers_to_build(config, virtual))
        specs = [layer_spec(config, mixers.get(layer)) for layer in layers]
        stage = Stage(
            config,
            TransformerBlockSubmodules(specs, layer_norm=RMSNorm),
            model["vocab_size"],
            max_sequence_length=0,
            pre_process=parallel_state.is_pipeline_first_stage(False, virtual),
            post_process=parallel_state.is_pipeline_last_stage(False, virtual),
            share_embeddings_and_output_weights=HEAD not in source.tensors,
            position_embedding_type="none",
            vp_stage=virtual,
        ).to(device)
        if stage.post_process and source.predicts_values:
            stage.output_layer = torch.nn.Linear(
                config.hidden_size, 1, False, device, config.params_dtype
            )
        if stage.pre_process and model.get("pad_token_id") is not None:
            hook = partial(_detach_padding_token, model["pad_token_id"])
            stage.embedding.register_forward_hook(hook, with_kwargs=True)
        for layer in stage.decoder.layers if config.num_moe_experts else ():
            layer.register_forward_pre_hook(layer.mlp.note_call, with_kwargs=True)
        stages.append(stage)
    return stages


def _detach_padding_token(
    pad: int, embedding: Any, args: Any, kwargs: Any, output: Tensor
) -> Tensor:
    """Stops the gradient of the padding token's embedding, as transformers does."""
    is_pad = pad == kwargs["input_ids"].T
    if embedding.config.sequence_parallel:
        is_pad = is_pad.split(len(output))[parallel_state.get_tensor_model_parallel_rank()]
    return torch.where(is_pad[..., None], output.detach(), output)

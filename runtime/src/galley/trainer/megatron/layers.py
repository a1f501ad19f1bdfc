"""Defines the Megatron layer spec that every platform runs, on that platform's kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from galley.packing.mixer import Mixer
from galley.platform import Platform
from galley.trainer.megatron.experts import Dispatch, ExpertBlock, with_adapter
from galley.trainer.megatron.fusions import Fusion


@dataclass(frozen=True, kw_only=True)
class MegatronLayers:
    """Declares how a family differs from a plain decoder, with or without experts."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """Overrides fields of Megatron's TransformerConfig."""
    mixers: Mapping[int, type] = field(default_factory=dict)
    """Maps a layer to the module that replaces its attention. It gets `packed_seq_params.mixer`."""
    fusions: Mapping[str, Fusion] = field(default_factory=dict)
    """Maps a parameter's name to its Fusion. All names are relative to the layer."""


@dataclass(kw_only=True)
class MixerParams(PackedSeqParams):  # type: ignore[misc]
    """Carries a micro-batch's mixer and rotary tables to each layer, even a recomputed one."""

    mixer: Mixer
    cos: Tensor
    sin: Tensor
    dispatches: dict[int, Dispatch] = field(default_factory=dict)
    """Keeps each layer's exchange under EP, so that recomputation repeats it with no host wait."""


class RMSNorm(nn.Module):
    """Replaces Megatron's norm, which refuses sequence parallelism and zero-centred weights."""

    platform: Platform

    def __init__(self, config: Any, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__()
        self._eps, self._offset = eps, float(config.layernorm_zero_centered_gamma)
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return self.platform.rms_norm(hidden, self.weight, self._eps, self._offset)


class CoreAttention(nn.Module):
    """Applies the rotary embedding, since Megatron's cannot follow segments, and then attends."""

    platform: Platform

    def __init__(self, layer_number: int, **unused: Any) -> None:
        super().__init__()
        self._layer = layer_number - 1

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: Any,
        packed_seq_params: MixerParams,
        **unused: Any,
    ) -> Tensor:
        params = packed_seq_params
        query, key = (
            self.platform.rotary(heads[:, 0], params.cos, params.sin) for heads in (query, key)
        )
        output = params.mixer.attend(self._layer, query, key, value[:, 0], query.shape[-1] ** -0.5)
        return output.flatten(1)[:, None]


class Attention(SelfAttention):  # type: ignore[misc]
    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Keeps only this rank's gates: Megatron 0.16 returns more when TP exceeds KV heads."""
        query, key, value, *gates = super().get_query_key_value_tensors(*args, **kwargs)
        for index, gate in enumerate(gates):
            sharers = gate.shape[2] // query.shape[2]
            gates[index] = gate.chunk(sharers, 2)[self.pg_collection.tp.rank() % sharers]
        return query, key, value, *gates

    def _apply_output_gate(self, output: Tensor, gate: Tensor) -> Tensor:
        """Gates as transformers does. Megatron would compile a kernel, which nothing checks."""
        return output * gate.reshape(output.shape).sigmoid()


def layer_spec(config: Any, mixer: type | None) -> Any:
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    layer, attention = spec.submodules, spec.submodules.self_attention
    layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
    attention.module, attention.submodules.core_attention = Attention, CoreAttention
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = RMSNorm
    if config.num_moe_experts:
        layer.mlp = ExpertBlock
    if mixer is not None:
        layer.self_attention = ModuleSpec(module=mixer)
    return spec


def use_platform(stage: nn.Module, platform: Platform) -> None:
    """Installs the platform's kernels. Megatron's own need Transformer Engine or a compiler."""
    for module in stage.modules():
        if isinstance(module, RMSNorm | CoreAttention | ExpertBlock):
            module.platform = platform
        elif isinstance(module, SharedExpertMLP):
            module.forward = partial(_shared_expert, platform, module)
        elif isinstance(module, MLP):
            module.forward = partial(_feed_forward, platform, module)
        elif isinstance(module, VocabParallelEmbedding) and module.tp_group.size() > 1:
            module.forward = partial(_embed, module)


def _embed(shard: Any, tokens: Tensor) -> Any:
    """Looks tokens up in a shard of the vocabulary. Megatron indexes by a mask, which may wait."""
    places = tokens - shard.vocab_start_index
    own = places.clamp(0, len(shard.weight) - 1)
    rows = embedding(own, shard.weight).masked_fill((own != places)[..., None], 0)
    if shard.reduce_scatter_embeddings:
        rows = rows.transpose(0, 1).contiguous()
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows, shard.tp_group)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(rows, shard.tp_group)


def _feed_forward(platform: Platform, mlp: Any, hidden: Tensor, **unused: Any) -> Any:
    return mlp.linear_fc2(platform.swiglu(mlp.linear_fc1(hidden)[0]))


def _shared_expert(platform: Platform, mlp: Any, hidden: Tensor) -> Tensor:
    output: Tensor = _feed_forward(platform, mlp, hidden)[0]
    if mlp.gate_weight is None:
        return output
    return output * linear(hidden, with_adapter(mlp, mlp.gate_weight).to(hidden.dtype)).sigmoid()

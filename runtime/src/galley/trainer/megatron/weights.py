"""Streams Hugging Face tensors into and out of Megatron's parameters, one parameter at a time."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from galley.family import TensorSpec
from galley.family.tensors import EMBEDDING, HEAD, QUERY_NORM, ROUTER
from galley.model.source import SourceModel
from galley.packing.collectives import stacked
from galley.trainer.backend import Stream
from galley.trainer.megatron.fusions import Fusion
from galley.trainer.megatron.model import Stage, family_layers

LAYER_PARAMETER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
EXPERT_NUMBER = re.compile(r"local_experts\.\d+\.")


def _layer_fusions(source: SourceModel) -> dict[str, Fusion]:
    qkv = tuple(f"self_attn.{kind}_proj.weight" for kind in "qkv")
    return {
        "input_layernorm.weight": Fusion(("input_layernorm.weight",)),
        "self_attention.linear_qkv.weight": Fusion(
            qkv, 0, source.text_config["num_key_value_heads"]
        ),
        "self_attention.q_layernorm.weight": Fusion((QUERY_NORM,)),
        "self_attention.k_layernorm.weight": Fusion(("self_attn.k_norm.weight",)),
        "self_attention.linear_proj.weight": Fusion(("self_attn.o_proj.weight",), 1),
        "pre_mlp_layernorm.weight": Fusion(("post_attention_layernorm.weight",)),
        "mlp.linear_fc1.weight": Fusion(("mlp.gate_proj.weight", "mlp.up_proj.weight"), 0),
        "mlp.linear_fc2.weight": Fusion(("mlp.down_proj.weight",), 1),
        "mlp.router.weight": Fusion((ROUTER,)),
        "mlp.experts.linear_fc1.weight": Fusion(
            ("mlp.experts.gate_up_proj",), 1, sections=lambda rows: rows[0].chunk(2)
        ),
        "mlp.experts.linear_fc2.weight": Fusion(("mlp.experts.down_proj",), 2),
        **family_layers(source).fusions,
    }


@dataclass
class Binding:
    """Pairs a Fusion with its parameter or, for experts, with this rank's experts in order."""

    fusion: Fusion
    holds_experts: bool
    parameters: list[Any] = field(default_factory=list)
    has_partial_gradient: bool = False
    """True if the ranks of `group` hold the same parameters, and each a term of their gradient."""

    def mark_parameters(self) -> None:
        for parameter in self.parameters:
            # Megatron needs this for the gradient norm, but sets it only when it initialises.
            parameter.tensor_model_parallel = self.fusion.axis is not None or self.holds_experts
            # It looks for copies across TP, and those of an expert's adapter are across ETP.
            if self.holds_experts and self.fusion.axis is None:
                parameter.shared = self.group.rank() > 0
            # At EP1 it would reduce experts with dense layers, and miss their copies across TP.
            parameter.allreduce = not self.holds_experts

    @property
    def group(self) -> Any:
        if self.holds_experts:
            return parallel_state.get_expert_tensor_parallel_group()
        return parallel_state.get_tensor_model_parallel_group()


class StageWeights:
    def __init__(
        self, tensors: Mapping[str, TensorSpec], bindings: list[Binding], device: torch.device
    ) -> None:
        self._tensors, self._bindings, self._device = tensors, bindings, device
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        held: list[Any] = [None] * self._pipeline.size()
        dist.all_gather_object(held, [b.fusion.sources for b in self._bindings], self._pipeline)
        # A tied embedding is on two stages, and either can send it.
        self._holders = {
            names: stage for stage, all_names in enumerate(held) for names in all_names
        }
        if unbound := tensors.keys() - {name for names in self._holders for name in names}:
            raise KeyError(f"No Megatron parameter holds {sorted(unbound)}")

    def read_shards(
        self, names: Container[str], read: Callable[[str, slice], Tensor]
    ) -> Iterator[tuple[Any, Tensor]]:
        """Yields these tensors' parameters with their shards, which `read(name, rows)` loads."""
        for binding in (b for b in self._bindings if b.fusion.sources[0] in names):
            rows, count = slice(None), len(binding.parameters)
            if binding.holds_experts:
                first = parallel_state.get_expert_model_parallel_rank() * count
                rows = slice(first, first + count)
            sources = [read(name, rows) for name in binding.fusion.sources]
            shard = binding.fusion.shard(sources, binding.group.rank(), binding.group.size())
            yield from zip(
                binding.parameters, shard if binding.holds_experts else [shard], strict=True
            )

    def stream(
        self, wanted: Container[str], value_of: Callable[[Any], Tensor], dtype: torch.dtype
    ) -> Stream:
        """Yields whole tensors. `value_of` picks a parameter's weight, master or gradient."""
        own = {binding.fusion.sources: binding for binding in self._bindings}
        for names, stage in self._holders.items():
            if names[0] not in wanted:
                continue
            shapes = [self._tensors[name].shape for name in names]
            if stage == self._pipeline.rank():
                tensors = [t.contiguous() for t in _gather(own[names], value_of, shapes)]
            else:
                tensors = [torch.empty(shape, dtype=dtype, device=self._device) for shape in shapes]
            for name, tensor in zip(names, tensors, strict=True):
                dist.broadcast(tensor, group=self._pipeline, group_src=stage)
                yield name, tensor


def _gather(
    binding: Binding, value_of: Callable[[Any], Tensor], shapes: list[tuple[int, ...]]
) -> list[Tensor]:
    shard = torch.stack([value_of(parameter).detach() for parameter in binding.parameters])
    if binding.holds_experts:
        shard = stacked(shard, parallel_state.get_expert_model_parallel_group()).flatten(0, 1)
    else:
        shard = shard[0]
    shards = stacked(shard, None if binding.fusion.axis is None else binding.group)
    return binding.fusion.unshard(shards.unbind(), shapes)


def bind(source: SourceModel, stages: Sequence[Stage]) -> list[Binding]:
    in_layer = _layer_fusions(source)
    outside = {
        "embedding.word_embeddings.weight": Fusion((EMBEDDING,), 0),
        "decoder.final_layernorm.weight": Fusion(("model.norm.weight",)),
        "output_layer.weight": Fusion(
            (HEAD if HEAD in source.tensors else EMBEDDING,), None if source.predicts_values else 0
        ),
    }
    bindings: dict[tuple[str, ...], Binding] = {}
    for stage in stages:
        for name, parameter in stage.named_parameters():
            if match := LAYER_PARAMETER.fullmatch(name):
                layer = stage.decoder.layers[int(match[1])].layer_number - 1
                fusion = in_layer[EXPERT_NUMBER.sub("", match[2])]
                sources = tuple(f"model.layers.{layer}.{part}" for part in fusion.sources)
                fusion = replace(fusion, sources=sources)
            else:
                fusion = outside[name]
            is_expert = EXPERT_NUMBER.search(name) is not None
            bindings.setdefault(fusion.sources, Binding(fusion, is_expert)).parameters.append(
                parameter
            )
    for binding in bindings.values():
        binding.mark_parameters()
    return list(bindings.values())

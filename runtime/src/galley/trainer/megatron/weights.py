"""Says which blocks of the Hugging Face tensors each of Megatron's parameters holds."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megatron.core import parallel_state
from torch import Tensor

from galley.family import TensorSpec
from galley.family.tensors import EMBEDDING, HEAD, QUERY_NORM, ROUTER
from galley.model.source import SourceModel
from galley.trainer.megatron.fusions import Fusion, Run
from galley.trainer.megatron.model import Stage, family_layers
from galley.weights.blocks import (
    Block,
    overlap,
    part_of,
    shape_of,
    shifted,
    span_boxes,
    volume,
    with_axis,
)

LAYER_PARAMETER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
EXPERT_STACKS = GATE_UP, DOWN = "mlp.gate_up.weight", "mlp.down.weight"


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
        GATE_UP: Fusion(("mlp.experts.gate_up_proj",), 1, sections=lambda rows: rows[0].chunk(2)),
        DOWN: Fusion(("mlp.experts.down_proj",), 2),
        **family_layers(source).fusions,
    }


@dataclass
class Binding:
    """Pairs a Fusion with its parameter. One that holds experts stacks those of this rank."""

    fusion: Fusion
    holds_experts: bool
    parameter: Any
    has_partial_gradient: bool = False
    """True if the ranks of `group` hold the same parameter, and each a term of its gradient."""

    def mark_parameter(self) -> None:
        parameter = self.parameter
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


class Span(NamedTuple):
    """Holds consecutive elements of a flattened parameter, as the distributed optimizer does."""

    start: int
    values: Tensor


def whole_span(parameter: Tensor) -> Span:
    return Span(0, parameter.detach().view(-1))


class StageWeights:
    """Presents this rank's parameters, or any state that is shaped like them, as blocks."""

    def __init__(self, tensors: Mapping[str, TensorSpec], bindings: list[Binding]) -> None:
        self.shapes = {name: spec.shape for name, spec in tensors.items()}
        self.duplicates: set[str] = set()
        """An earlier rank of the TP group, or an earlier stage, holds these tensors too."""
        self._bindings = {name: b for b in bindings for name in b.fusion.sources}
        self._runs: dict[str, list[Run]] = {}
        self._expert_rank = parallel_state.get_expert_model_parallel_rank()
        for binding in bindings:
            fusion, group = binding.fusion, binding.group
            shapes = [self.shapes[name] for name in fusion.sources]
            self._runs |= fusion.runs(shapes, group.rank(), group.size())
            if fusion.axis is None and group.rank() > 0:
                self.duplicates.update(fusion.sources)
        if parallel_state.get_pipeline_model_parallel_rank() > 0:  # a tied head
            self.duplicates.add(EMBEDDING)

    def blocks(self, name: str, span_of: Callable[[Any], Span]) -> list[Block]:
        """Returns views of a tensor's blocks in what `span_of` gives for each parameter."""
        if (binding := self._bindings.get(name)) is None:
            return []
        blocks: list[Block] = []
        parameter = binding.parameter
        first_expert = self._expert_rank * len(parameter) if binding.holds_experts else 0
        for box, values in _unflatten(span_of(parameter), parameter.shape):
            local = Block(with_axis(box, 0, shifted(box[0], first_expert)), values)
            blocks += _in_source(local, self._runs[name])
        return blocks


def _unflatten(span: Span, shape: Sequence[int]) -> Iterator[Block]:
    """Yields a span as blocks in its parameter's own coordinates."""
    offset = 0
    for box in span_boxes(shape, span.start, span.start + len(span.values)):
        yield Block(box, span.values[offset : offset + volume(box)].view(shape_of(box)))
        offset += volume(box)


def _in_source(local: Block, runs: list[Run]) -> Iterator[Block]:
    """Yields what a block of a fused parameter holds of one source, in the source's coordinates."""
    for run in runs:
        if box := overlap(local.box, with_axis(local.box, run.axis, run.in_shard)):
            indices = shifted(box[run.axis], run.source_start - run.in_shard.start)
            yield Block(with_axis(box, run.axis, indices), part_of(local, box))


def bind(source: SourceModel, stages: Sequence[Stage]) -> list[Binding]:
    in_layer = _layer_fusions(source)
    outside = {
        "embedding.word_embeddings.weight": Fusion((EMBEDDING,), 0),
        "decoder.final_layernorm.weight": Fusion(("model.norm.weight",)),
        "output_layer.weight": Fusion(
            (HEAD if HEAD in source.tensors else EMBEDDING,), None if source.predicts_values else 0
        ),
    }
    bindings = []
    for stage in stages:
        for name, parameter in stage.named_parameters():
            if match := LAYER_PARAMETER.fullmatch(name):
                layer = stage.decoder.layers[int(match[1])].layer_number - 1
                fusion = in_layer[match[2]]
                sources = tuple(f"model.layers.{layer}.{part}" for part in fusion.sources)
                fusion = replace(fusion, sources=sources)
            else:
                fusion = outside[name]
            binding = Binding(fusion, name.endswith(EXPERT_STACKS), parameter)
            binding.mark_parameter()
            bindings.append(binding)
    return bindings

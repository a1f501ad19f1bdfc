"""Works out the sizes of a model from which its memory and its FLOPs follow."""

import math
import re
from dataclasses import dataclass
from typing import Self

from galley.family import Config, ModelFamily, expert_count
from galley.family.tensors import HEAD, head_dim

# Values that a layer keeps for its backward pass, for each output of its projections. They are
# fitted to the CPU's kernels.
KEPT_IN_ATTENTION, KEPT_IN_RECURRENCE, KEPT_IN_FFN, KEPT_IN_EXPERTS = 2.5, 11.0, 1.5, 2.5
KEPT_HIDDEN_STATES = 4
# What the portable kernels keep besides. It is assumed wherever nothing was measured.
SPARE_IN_ATTENTION, SPARE_IN_FFN, SPARE_HIDDEN_STATES = 1.0, 0.5, 2
KEPT_A_RECURRENT_HEAD = 400  # the delta rule's matrices of chunk by chunk
FLOAT32 = 4
LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")


@dataclass(frozen=True)
class Dimensions:
    """Holds a model's sizes. Each `layer_` field is a mean over all the layers."""

    layers: int
    hidden: int
    vocabulary: int
    tied: bool
    parameters: int
    layer_dense: float
    layer_experts: float
    layer_activations: float
    """The number of values that a layer keeps for each token, with the CPU's float32 kernels."""
    layer_spare_activations: float
    active_weights: float
    """The number of weights that multiply one token, over all the layers."""
    attention_layers: int
    query_heads: int
    key_heads: int
    head_width: int
    largest_tensor: int
    largest_in_layer: int
    """The values of a layer's largest parameter, with gate and up joined as in Megatron."""
    recurrent_state: int
    """The number of values in one sample's delta-rule state, over all the layers."""
    convolution_state: int
    """The number of inputs that the convolutions keep for one sample, over all the layers."""

    @classmethod
    def of(cls, family: ModelFamily, config: Config) -> Self:
        shapes = {name: spec.shape for name, spec in family.tensors(config).items()}
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        dense = experts = largest = recurrent_heads = convolution_state = 0
        activations, attending = float(KEPT_HIDDEN_STATES * hidden * layers), set()
        spare = float(SPARE_HIDDEN_STATES * hidden * layers)
        for name, shape in shapes.items():
            if not (match := LAYER.fullmatch(name)):
                continue
            largest = max(largest, math.prod(shape) * (2 if "gate_proj" in name else 1))
            if expert_count(config) and "experts" in name:
                experts += math.prod(shape)
                activations += KEPT_IN_EXPERTS * config["num_experts_per_tok"] * shape[1]
                continue
            dense += math.prod(shape)
            if name.endswith("A_log"):  # one decay rate for each head of the delta rule
                recurrent_heads += shape[0]
            elif len(shape) == 3 and shape[1] == 1:  # a convolution: [channels, 1, taps]
                convolution_state += shape[0] * (shape[2] - 1)
            if len(shape) != 2 or re.search(r"(o|out|down)_proj", name):
                continue
            if "self_attn" in name:
                attending.add(match[1])
                activations += KEPT_IN_ATTENTION * shape[0]
                spare += SPARE_IN_ATTENTION * shape[0]
            elif "mlp" in name:
                activations += KEPT_IN_FFN * shape[0]
                spare += SPARE_IN_FFN * shape[0]
            else:
                activations += KEPT_IN_RECURRENCE * shape[0]
        activations += KEPT_A_RECURRENT_HEAD * recurrent_heads
        key_width, value_width = (
            config.get(f"linear_{kind}_head_dim", head_dim(config)) for kind in ("key", "value")
        )
        return cls(
            layers,
            hidden,
            config["vocab_size"],
            HEAD not in shapes,
            sum(map(math.prod, shapes.values())),
            dense / layers,
            experts / layers,
            activations / layers,
            spare / layers,
            dense + (experts and experts * config["num_experts_per_tok"] / expert_count(config)),
            len(attending),
            config["num_attention_heads"],
            config["num_key_value_heads"],
            head_dim(config),
            max(map(math.prod, shapes.values())),
            largest,
            recurrent_heads * key_width * value_width,
            convolution_state,
        )

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    def cache_values(self, tp: int) -> int:
        """Returns the size of one token's keys and values on one of a replica's devices."""
        return 2 * self.attention_layers * max(self.key_heads // tp, 1) * self.head_width

    def state_bytes(self, width: int) -> int:
        """Returns the size of one sample's recurrent state. The delta rule's is always float32."""
        return FLOAT32 * self.recurrent_state + width * self.convolution_state

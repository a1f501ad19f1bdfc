"""Fuses the projections that share an input into one matrix product while sampling.

Their weights are views of one buffer, so that nothing is copied and nothing goes stale.
"""

from functools import partial

import torch
from torch import Tensor, nn

from galley.model.causal import CausalModel
from galley.platform import Platform
from galley.platform.sampling import is_sampling

# Each tuple is in the order in which the model calls the projections.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def join_projections(model: CausalModel, platform: Platform) -> None:
    """Fuses an unsharded model's projections. Call it once dtype and device are final."""
    for module in model.modules():
        if module in model.family_modules:  # the parts of a joined product are not contiguous
            continue
        for names in SIBLINGS:
            found = (getattr(module, name, None) for name in names)
            layers = [layer for layer in found if isinstance(layer, nn.Linear)]
            if len(layers) == len(names) and all(layer.bias is None for layer in layers):
                _Joined(layers, platform)


class _Joined:
    def __init__(self, layers: list[nn.Linear], platform: Platform) -> None:
        self._layers, self._platform = layers, platform
        self._sizes = [layer.out_features for layer in layers]
        self._weight = torch.cat([layer.weight.detach() for layer in layers])
        self._cached: dict[int, tuple[Tensor, Tensor]] = {}
        for number, part in enumerate(self._weight.split(self._sizes)):
            layers[number].weight.data = part
            layers[number].forward = partial(self._project, number)  # type: ignore[method-assign]

    def _project(self, number: int, rows: Tensor) -> Tensor:
        if number == 0 and is_sampling():
            outputs = self._platform.linear(rows, self._weight).split_with_sizes(self._sizes, -1)
            self._cached = {n: (rows, output) for n, output in enumerate(outputs)}
        cached_rows, output = self._cached.pop(number, (None, rows))
        return (
            output
            if cached_rows is rows
            else self._platform.linear(rows, self._layers[number].weight)
        )

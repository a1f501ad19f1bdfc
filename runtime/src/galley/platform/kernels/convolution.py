"""Implements linear attention's short causal convolution on a packed row.

A state holds a sequence's last inputs as [channels, taps], oldest first. Nothing reads the oldest,
but fused kernels expect it.
"""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from galley.platform.kernels.segments import Segments


def packed_convolution(
    row: Tensor,
    weight: Tensor,
    segments: Segments,
    silu: bool = False,
    initial: Tensor | None = None,
) -> Tensor:
    """Convolves [tokens, channels] by [channels, taps]. A segment continues from its parent.

    In a row without parents, each segment may instead continue from its `initial` state.
    """
    shifted = pad(row, (0, 0, 0, 1))
    output = row * weight[:, -1]
    for distance in range(1, weight.shape[1]):
        shifted = shifted.index_select(0, segments.predecessors)
        if initial is not None:
            shifted[segments.sequences.long_bounds[:-1]] = initial[..., -distance]
        output = torch.addcmul(output, shifted[:-1], weight[:, -1 - distance])
    return nn.functional.silu(output) if silu else output


def convolution_step(inputs: Tensor, weight: Tensor, state: Tensor, silu: bool = False) -> Tensor:
    """Convolves one token of [batch, channels], and moves it into the state."""
    window = torch.cat([state[..., 1:], inputs[..., None]], -1)
    state.copy_(window)
    output = (window * weight).sum(-1)
    return nn.functional.silu(output) if silu else output


def initial_states(row: Tensor, taps: int, segments: Segments) -> Tensor | None:
    """Returns the state that each segment inherits from its ancestors, or None if none has any."""
    if all(parent is None for parent in segments.parents):
        return None
    bounds = segments.sequences.long_bounds
    places, is_missing = _inherited_places(bounds, segments.predecessors, taps)
    # Siblings read the same places. On a device, index_select would add their gradients in an
    # order that varies, and indexing does not.
    return row[places].masked_fill(is_missing, 0).mT


def final_states(row: Tensor, taps: int, segments: Segments, initial: Tensor | None) -> Tensor:
    """Returns the state after each segment of a row without parents."""
    bounds = segments.sequences.long_bounds
    places = bounds[1:, None] + torch.arange(-taps, 0, device=row.device)
    in_segment = places - bounds[:-1, None]
    own, is_own = row[places.clamp(min=0)].mT, (in_segment >= 0)[:, None]
    if initial is None:
        return torch.where(is_own, own, 0)
    older = initial.gather(2, (in_segment % taps)[:, None].expand_as(initial))
    return torch.where(is_own, own, older)


@lru_cache(maxsize=8)  # by the tensors' identity, so that the layers of a pass share the result
def _inherited_places(bounds: Tensor, predecessors: Tensor, taps: int) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # a later pass may keep them for its gradient
        steps = [bounds[:-1]]
        for _ in range(taps):
            steps.insert(0, predecessors[steps[0]])
        places, tokens = torch.stack(steps[:-1], 1), len(predecessors) - 1
        return places % tokens, (places == tokens)[..., None]

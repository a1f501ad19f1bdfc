"""Lets a linear layer's backward pass compute its input again, in place of keeping it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Origin(NamedTuple):
    """Says how to compute a tensor from others, which the backward pass keeps anyway."""

    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def recomputable(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Calls a cheap function whose backward pass keeps its inputs, and notes that on the output."""
    output = function(*inputs)
    vars(output)["origin"] = Origin(function, inputs)
    return output


def origin_of(tensor: Tensor) -> Origin:
    """Returns how a `recomputable` tensor was made. Any other is made from itself."""
    return vars(tensor).get("origin") or kept(tensor)


def kept(tensor: Tensor) -> Origin:
    """Returns the origin under which the backward pass keeps the tensor itself."""
    return Origin(Tensor.detach, (tensor,))

"""Lets a linear layer's backward pass compute its input again, in place of keeping it."""

from collections.abc import Callable, Sequence

from torch import Tensor


class Origin:
    """Says how to compute a tensor from `inputs`, which the backward pass keeps anyway.

    Several layers may read one tensor, as the query, key and value projections do. It is computed
    for the first of their backward passes, and dropped after the last.
    """

    def __init__(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> None:
        self.inputs, self._recomputation = inputs, _Recomputation(function)

    def add_reader(self) -> Callable[[Sequence[Tensor]], Tensor]:
        """Returns a function for one backward pass to call once, with its saved `inputs`."""
        self._recomputation.readers += 1
        return self._recomputation


class _Recomputation:
    """Holds no inputs, so that autograd and activation checkpointing alone decide what is kept."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function, self.readers = function, 0
        self._output: Tensor | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        output = self._function(*inputs) if self._output is None else self._output
        self.readers -= 1
        self._output = output if self.readers > 0 else None
        return output


def recomputable(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Calls a cheap function whose backward pass keeps its inputs, and notes that on the output."""
    output = function(*inputs)
    if output.requires_grad:
        vars(output)["origin"] = Origin(function, inputs)
    return output


def origin_of(tensor: Tensor) -> Origin:
    """Returns how a `recomputable` tensor was made. Any other is made from itself."""
    return vars(tensor).get("origin") or Origin(Tensor.detach, (tensor,))

"""Turns the delta rule's initial and final states into tokens, so that gradients reach them.

With no decay, a token whose key is the i-th unit vector and whose beta is 1 sets row i of the
state to its value. A token with that query and a beta of 0 reads row i, and changes nothing. So a
state costs as many tokens as a key is wide, however long the prefix that it stands for.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from galley.platform.kernels.segments import Sequences


class StateTokens:
    """Puts tokens that write `initial` before each sequence, and ones that read its state after."""

    def __init__(
        self,
        columns: Sequence[Tensor],
        sequences: Sequences,
        initial: Tensor | None,
        reads_states: bool,
    ) -> None:
        self.columns, self.bounds = list(columns), sequences.long_bounds
        self._own: Tensor | None = None
        self._reading: Tensor | None = None
        if initial is None and not reads_states:
            return
        (tokens, heads, width), device = columns[1].shape, sequences.device
        before, after = width * (initial is not None), width * reads_states
        added = torch.arange(len(self.bounds), device=device) * (before + after)
        shifts = added[:-1].repeat_interleave(self.bounds.diff(), output_size=tokens)
        self._own = torch.arange(tokens, device=device) + shifts + before
        self.bounds = self.bounds + added
        length = tokens + len(sequences.lengths) * (before + after)
        query, key, value, _, beta = self.columns = [
            x.new_zeros(length, *x.shape[1:]).index_copy_(0, self._own, x) for x in columns
        ]
        rows = torch.arange(width, device=device)
        units = torch.eye(width, dtype=key.dtype, device=device).repeat(len(sequences.lengths), 1)
        units = units[:, None].expand(-1, heads, -1)
        if initial is not None:
            writing = (self.bounds[:-1, None] + rows).flatten()
            key.index_copy_(0, writing, units)
            value.index_copy_(0, writing, initial.transpose(1, 2).flatten(0, 1).to(value.dtype))
            beta.index_fill_(0, writing, 1)
        if reads_states:
            self._reading = self.bounds[1:, None] - width + rows
            query.index_copy_(0, self._reading.flatten(), units)

    def results(self, output: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the outputs of the sequences' own tokens, and the states that were read."""
        own = output if self._own is None else output.index_select(0, self._own)
        if self._reading is None:
            return own, None
        read = output.index_select(0, self._reading.flatten())
        return own, read.unflatten(0, self._reading.shape).transpose(1, 2)

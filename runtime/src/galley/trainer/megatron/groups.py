"""Makes Megatron's process groups for a layout, and switches between layouts in one process."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import parallel_state, tensor_parallel

from galley.packing.collectives import Group
from galley.recipe.schema import Trainer
from galley.trainer.shard import Groups


def _globals() -> dict[str, Any]:
    """Returns the module's variables in which Megatron keeps its one set of process groups."""
    return {n: v for n, v in vars(parallel_state).items() if re.fullmatch("_[A-Z_]+", n)}


_UNINITIALIZED = _globals()
_BY_DEGREES: dict[tuple[int, ...], dict[str, Any]] = {}


@contextmanager
def using_layout(layout: Trainer) -> Iterator[Groups]:
    """Makes a layout's groups Megatron's own within the block.

    The first layout, which is that of every model that trains, stays in place outside blocks too.
    """
    degrees = layout.megatron_degrees
    if degrees not in _BY_DEGREES:
        vars(parallel_state).update(_UNINITIALIZED)
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            layout.vpp if layout.vpp > 1 else None,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # layers need a seed, though unused
        _BY_DEGREES[degrees] = _globals()
    vars(parallel_state).update(_BY_DEGREES[degrees])
    try:
        context = _if_divided(parallel_state.get_context_parallel_group())
        both = _if_divided(parallel_state.get_tensor_and_context_parallel_group())
        vocabulary = _if_divided(parallel_state.get_tensor_model_parallel_group())
        yield Groups(context, vocabulary, both if layout.sequence_parallel else context)
    finally:
        vars(parallel_state).update(next(iter(_BY_DEGREES.values())))


def _if_divided(group: Any) -> Group:
    return group if group.size() > 1 else None

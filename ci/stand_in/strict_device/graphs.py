"""CUDA graphs: operators are recorded once, and replayed on the same memory with no Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from strict_device.memory import storage_of, tensors_in
from strict_device.state import require, thread, unchecked


class Graph:
    def __init__(self) -> None:
        self._steps: list[tuple[Callable, tuple, dict, list[Tensor]]] = []
        self._moves: dict[torch.UntypedStorage, int] = {}
        self._own: set[torch.UntypedStorage] = set()
        self._overwritten: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def record(
        self, operator: OpOverload, compute: Callable, args: tuple, kwargs: dict, is_new: bool
    ):
        """Runs the operator, to give Python its results, and keeps it for each replay."""
        if torch.Tag.inplace_view in operator.tags:
            return compute(*args, **kwargs)
        for storage in map(storage_of, tensors_in((*args, *kwargs.values()))):
            self._moves[storage] = storage.moves
        if operator._schema.is_mutable:
            for storage in map(storage_of, tensors_in([kwargs.get("out", args[0])])):
                if storage not in self._own and storage not in self._overwritten:
                    self._overwritten[storage] = storage.clone()
        # Aliases keep the shapes of this moment, whatever Python does to the tensors afterwards.
        kept = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        result = compute(*args, **kwargs)
        outputs = [tensor.detach() for tensor in tensors_in([result])] if is_new else []
        self._own.update(set(map(storage_of, outputs)) - self._moves.keys())
        self._steps.append((compute, *kept, outputs))
        return result

    def pool(self) -> None:
        """Graphs share no memory here, so a replay never overwrites another graph's result."""

    def undo(self) -> None:
        """Puts back what the recording changed, since a real one computes nothing."""
        with unchecked():
            for storage, before in self._overwritten.items():
                storage.copy_(before)
            for storage in self._own:
                storage.fill_(0xFF)  # which is NaN in every floating dtype
        self._overwritten.clear()

    def replay(self) -> None:
        has_moved = any(storage.moves != moves for storage, moves in self._moves.items())
        require(not has_moved, "a graph holds the addresses of memory that was offloaded since")
        with unchecked(), torch.inference_mode():
            for compute, args, kwargs, outputs in self._steps:
                result = compute(*args, **kwargs)
                for kept, new in zip(outputs, tensors_in([result]), strict=False):
                    kept.copy_(new)


@contextmanager
def recording(graph: Graph, **options: object) -> Iterator[None]:
    require(thread.graph is None, "one graph records at a time")
    thread.graph = graph
    try:
        yield
    finally:
        thread.graph = None
        graph.undo()

"""Runs real Triton kernels on the stand-in's tensors, under Triton's own interpreter."""

from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor, _implicit_cvt

from strict_device.triton_launches import launch_kernel


def serve_triton() -> None:
    Autotuner._bench = lambda *args, **kwargs: [
        0.0
    ]  # nothing can be timed, so the first tiling wins
    interpret = GridExecutor.__call__

    def run(executor: GridExecutor, /, *args, **kwargs) -> None:
        widened: dict[torch.UntypedStorage, Tensor] = {}

        def widen(tensor: Tensor) -> Tensor:
            """The interpreter has no bfloat16 arithmetic, so results are rounded when stored."""
            if tensor.dtype != torch.bfloat16:
                return tensor
            if (storage := tensor.untyped_storage()) not in widened:
                widened[storage] = _whole(storage).float()
            return widened[storage].as_strided(
                tensor.shape, tensor.stride(), tensor.storage_offset()
            )

        with patch.dict(executor.fn.__globals__, range=_counted_in_triton):
            args, kwargs = tree_map_only(Tensor, widen, (args, kwargs))
            interpret(executor, *args, **kwargs)
            for storage, values in widened.items():
                _whole(storage).copy_(values)

    def launch(executor: GridExecutor, /, *args, **kwargs) -> None:
        launch_kernel(executor.fn.__name__, partial(run, executor), *args, **kwargs)

    GridExecutor.__call__ = launch


def _whole(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.bfloat16).set_(storage)


def _counted_in_triton(*bounds):
    """Compiled, a loop's counter is a Triton scalar. The interpreter leaves it a Python int."""
    return map(_implicit_cvt, range(*bounds))

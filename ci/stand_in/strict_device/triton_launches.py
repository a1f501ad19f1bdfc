"""Makes each launch of a Triton kernel one operator, which is checked, counted and recorded."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from strict_device.kernels import calls
from strict_device.memory import require_on_device
from strict_device.state import thread, unchecked

_launches: dict[int, Callable[[list[Tensor]], None]] = {}
_numbers = count()
_library = torch.library.Library("stand_in", "FRAGMENT")
_library.define("triton_kernel(Tensor(a!)[] tensors, int number) -> ()")
_library.impl("triton_kernel", lambda tensors, number: _launches[number](tensors), "CPU")


def launch_kernel(name: str, kernel: Callable[..., object], /, *args, **kwargs) -> None:
    """Runs `kernel` with the stand-in off. It may write to any of its tensors."""
    calls[name] += 1
    values, layout = tree_flatten((args, kwargs))
    tensors = [value for value in values if isinstance(value, Tensor)]
    constants = {n: value for n, value in enumerate(values) if not isinstance(value, Tensor)}

    def run(tensors: list[Tensor]) -> None:
        # A kernel writes through pointers, which autograd's version counters do not see.
        with unchecked(), torch.no_grad():
            memory = (tensor.data for tensor in tensors)
            values = [constants[n] if n in constants else next(memory) for n in range(size)]
            args, kwargs = tree_unflatten(values, layout)
            kernel(*args, **kwargs)

    size, number = len(values), next(_numbers)
    _launches[number] = run
    with torch._C.DisableTorchFunction():
        require_on_device(name, tensors)
    with torch.no_grad():
        torch.ops.stand_in.triton_kernel(tensors, number)
    if thread.graph is None:
        del _launches[number]

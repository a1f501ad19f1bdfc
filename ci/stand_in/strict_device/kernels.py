"""Turns a plain-torch function into a vendor's fused kernel."""

from collections import Counter
from collections.abc import Callable
from functools import wraps

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from strict_device import launches, memory
from strict_device.memory import put, require_on_device, tensors_in
from strict_device.state import require, thread, unchecked

calls: Counter[str] = Counter()
"""How often this process has called each kernel."""


def kernel(reference: Callable) -> Callable:
    """The kernel takes device tensors only, and never waits, whatever its `reference` does."""

    @wraps(reference)
    def launch(*args, **kwargs):
        calls[reference.__name__] += 1
        require(thread.graph is None, f"a graph cannot record {reference.__name__}")
        values, layout = tree_flatten((args, kwargs))
        with torch._C.DisableTorchFunction():
            require_on_device(reference.__name__, tensors_in(values))
        result = []
        outputs = iter(_Launch.apply(reference, layout, result, *values))
        leaves, shape = tree_flatten(result.pop())
        return tree_unflatten([next(outputs) if torch.is_tensor(x) else x for x in leaves], shape)

    return launch


class _Launch(torch.autograd.Function):
    """Runs a reference, and later its backward pass, with the stand-in turned off."""

    @staticmethod
    def forward(ctx, reference, layout, result, *values):
        ctx.save_for_backward(*(x for x in values if torch.is_tensor(x)))
        ctx.reference, ctx.layout = reference, layout
        launches.launch(reference.__name__)
        ctx.constants = {n: x for n, x in enumerate(values) if not torch.is_tensor(x)}
        with unchecked():
            args, kwargs = tree_unflatten(values, layout)
            result.append(reference(*args, **kwargs))
            return tuple(put(x.clone(), memory.device()) for x in tensors_in(result))

    @staticmethod
    def backward(ctx, *grads):
        saved, needed = iter(ctx.saved_tensors), ctx.needs_input_grad[3:]
        launches.launch(f"{ctx.reference.__name__} backward")
        with unchecked(), torch.enable_grad():
            require_on_device(ctx.reference.__name__, list(grads))
            values = [
                ctx.constants[n] if n in ctx.constants else next(saved).detach().requires_grad_(on)
                for n, on in enumerate(needed)
            ]
            args, kwargs = tree_unflatten(values, ctx.layout)
            pairs = zip(tensors_in([ctx.reference(*args, **kwargs)]), grads, strict=True)
            differentiable = [(output, grad) for output, grad in pairs if output.requires_grad]
            require(differentiable, f"{ctx.reference.__name__} has no gradient")
            outputs, grads = zip(*differentiable, strict=True)
            leaves = [x for x, on in zip(values, needed, strict=True) if on]
            found = iter(torch.autograd.grad(outputs, leaves, grads, allow_unused=True))
            results = [next(found) if on else None for on in needed]
            placed = [x if x is None else put(x.clone(), memory.device()) for x in results]
        return None, None, None, *placed

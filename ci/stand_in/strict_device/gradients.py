"""The checks of autograd's engine, which cannot make them itself since it sees only the CPU."""

import torch
from torch.autograd.function import BackwardCFunction, Function
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from strict_device.memory import Place, place_of, tensors_in
from strict_device.state import Refused, unchecked


def require_same_place(gradient: object, expected: Place) -> None:
    if not torch._C._len_torch_dispatch_stack():  # a kernel's reference runs unchecked
        return
    if isinstance(gradient, torch.Tensor) and gradient.ndim and expected:  # a scalar is moved
        with torch._C.DisableTorchFunction():
            place = place_of(gradient)
        if place not in (expected, None):
            raise Refused(f"A tensor on {expected} needs a gradient on the same device: {place}.")


def _places(values: tuple) -> list[Place]:
    """Returns the place of each value that will get a gradient."""
    with torch._C.DisableTorchFunction():
        return [place_of(x) if torch.is_tensor(x) and x.requires_grad else None for x in values]


def check_backward_passes(mode: TorchFunctionMode) -> None:
    run_backward, forward, backward = (
        torch.autograd._engine_run_backward,
        Function.apply.__func__,
        BackwardCFunction.apply,
    )

    def run(outputs, grad_tensors, *args, **kwargs):
        for gradient, place in zip(grad_tensors, _places(outputs), strict=False):
            require_same_place(gradient, place)
        with mode:  # torch turns it off here, but recomputation and hooks still need it
            return run_backward(outputs, grad_tensors, *args, **kwargs)

    def noted_forward(function, *args, **kwargs):
        result = forward(function, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            for output in tensors_in([result]):
                if isinstance(output.grad_fn, function._backward_cls):
                    output.grad_fn.input_places = _places(args)
        return result

    def checked_backward(node, *grads):
        result = backward(node, *grads)
        gradients = result if isinstance(result, tuple) else (result,)
        for gradient, place in zip(gradients, getattr(node, "input_places", ()), strict=False):
            require_same_place(gradient, place)
        return result

    torch.autograd._engine_run_backward = run
    Function.apply, BackwardCFunction.apply = classmethod(noted_forward), checked_backward
    # Recomputation compares each tensor's device with one that it noted while the mode was off.
    checks = checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = unchecked()(checks["default"])

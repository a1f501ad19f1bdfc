"""The function mode, which sees Python's calls and turns each device into the CPU with a tag."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from strict_device import memory
from strict_device.gradients import require_same_place
from strict_device.memory import (
    HOST,
    Place,
    named_place,
    pin,
    place_of,
    require_resident,
    tensors_in,
)
from strict_device.state import process, require, thread
from strict_device.waits import require_arrived, wait

FACTORIES = _device_constructors()
HANDLERS: dict[Callable, Callable] = {}


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if handler := HANDLERS.get(function):
            return handler(function, *args, **kwargs)
        if generator := kwargs.get("generator"):
            _check_generator(generator, args, kwargs)
        if function in FACTORIES or "device" in kwargs or "pin_memory" in kwargs:
            return _create(function, *args, **kwargs)
        result = function(*args, **kwargs)
        if thread.made_unplaced:
            thread.made_unplaced = False
            _place_like(tensors_in((*args, *kwargs.values())), tensors_in([result]))
        return result


def _check_generator(generator: torch.Generator, args: tuple, kwargs: dict) -> None:
    inputs, asked = tensors_in(args), kwargs.get("device")
    place = _device_of(inputs[0]) if inputs and asked is None else named_place(asked or HOST)
    is_fit = place is None or place.type in ("meta", generator.device.type)
    require(is_fit, f"a generator draws on the same device only, and this is {generator.device}'s")


def _place_like(inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Puts the outputs that torch's C++ made without an input where the call's inputs are."""
    places = {place_of(tensor) for tensor in inputs}
    place = next(iter(places - {HOST, None}), None if None in places else HOST)
    for tensor in outputs:
        if place_of(tensor) is None:
            memory.put(tensor, place)


def _handles(*functions: Callable) -> Callable:
    def register(handler: Callable) -> Callable:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _device_of(tensor: Tensor) -> torch.device:
    return tensor.device if tensor.is_meta else place_of(tensor) or memory.device()


def _is_on_device(tensor: Tensor) -> bool:
    return not tensor.is_meta and place_of(tensor) != HOST


def _at(place: Place, function: Callable, *args, **kwargs):
    before, thread.target = thread.target, place
    try:
        return function(*args, **kwargs)
    finally:
        thread.target = before


def _create(function: Callable, *args, pin_memory: bool = False, **kwargs):
    asked = kwargs.get("device")
    place = (HOST if function in FACTORIES else None) if asked is None else named_place(asked)
    if place and asked is not None:
        kwargs["device"] = HOST
    result = _at(place, function, *args, **kwargs)
    return pin(result) if pin_memory else result


@_handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def _from_data(function, *args, device=None, pin_memory=False, requires_grad=False, **kwargs):
    if device is None and function is Tensor.new_tensor:
        device = _device_of(args[0])
    if device is not None and not named_place(device):
        return function(*args, device=device, **kwargs)
    result = function(*args, **kwargs)
    if device is not None:
        result = move(result, named_place(device))
    result = result.requires_grad_() if requires_grad else result
    return pin(result) if pin_memory else result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place, dtype, non_blocking, layout):
        ctx.origin = _device_of(tensor), tensor.dtype
        moved = _at(place, torch.empty_like, tensor, dtype=dtype, **layout)
        if non_blocking and place == HOST:
            pin(moved)
        return moved.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        with torch._C.DisableTorchFunction():
            return move(grad, *ctx.origin), None, None, None, None


def move(
    tensor: Tensor, place: Place, dtype=None, non_blocking=False, copy=False, **rest
) -> Tensor:
    if place == _device_of(tensor):
        return tensor.to(dtype or tensor.dtype, copy=copy, **rest)
    return _Move.apply(tensor, place, dtype, non_blocking, rest)


@_handles(Tensor.to)
def _to(function, tensor, *args, **kwargs):
    args, rest = list(args), dict(kwargs)
    device = rest.pop("device", None)
    if args and isinstance(args[0], Tensor):
        args[:1] = _device_of(args[0]), args[0].dtype
    if args and not isinstance(args[0], torch.dtype):
        device = args.pop(0)
    if device is None or tensor.is_meta or not (place := named_place(device)):
        return function(tensor, *([] if device is None else [device]), *args, **rest)
    return move(tensor, place, *args, **rest)


@_handles(torch._C._nn._parse_to)
def _parse_to(function, *args, **kwargs):
    if args and type(args[0]) is int:
        args = (memory.device(args[0]), *args[1:])
    return function(*args, **kwargs)


@_handles(Tensor.cpu)
def _cpu(function, tensor, **kwargs):
    return move(tensor, HOST, **kwargs)


@_handles(Tensor.cuda)
def _cuda(function, tensor, device=None, non_blocking=False):
    return move(tensor, named_place("cuda" if device is None else device), None, non_blocking)


@_handles(Tensor.type_as)
def _type_as(function, tensor, other):
    return _to(Tensor.to, tensor, other)


@_handles(Tensor.type)
def _type(function, tensor, *args, **kwargs):
    result = function(tensor, *args, **kwargs)
    if isinstance(result, str) and _is_on_device(tensor):
        kind = "cuda" if "cuda" in process.aliases else process.device_type
        return result.replace("torch.", f"torch.{kind}.")
    return result


@_handles(Tensor.numpy, Tensor.__array__)
def _numpy(function, tensor, *args, **kwargs):
    if kwargs.get("force"):
        tensor = move(tensor, HOST)
    if _is_on_device(tensor):
        raise TypeError(f"can't convert {_device_of(tensor)} device type tensor to numpy.")
    return function(tensor, *args, **kwargs)


@_handles(Tensor.tolist)
def _tolist(function, tensor):
    require_resident(tensor, "tolist")
    if _is_on_device(tensor):
        wait("tolist")
    require_arrived(tensor, "tolist")
    with torch._C._DisableTorchDispatch():
        return function(tensor)


@_handles(Tensor.__deepcopy__)
def _deep_copy(function, tensor, memo):
    return memory.put(function(tensor, memo), place_of(tensor))


@_handles(Tensor.__repr__)
def _as_text(function, tensor, **kwargs):
    require_resident(tensor, "print")
    if not _is_on_device(tensor):
        return function(tensor, **kwargs)
    wait("print")
    return f"{function(tensor, **kwargs)[:-1]}, device='{_device_of(tensor)}')"


@_handles(Tensor.grad.__set__)
def _set_gradient(function, tensor, gradient):
    require_same_place(gradient, place_of(tensor))
    return function(tensor, gradient)


def _answer(question: Callable[[Tensor], object], function, tensor, *args, **kwargs):
    return question(tensor)


HANDLERS |= {
    function: partial(_answer, question)
    for function, question in {
        Tensor.device.__get__: _device_of,
        Tensor.is_cpu.__get__: lambda tensor: _device_of(tensor) == HOST,
        Tensor.is_cuda.__get__: lambda tensor: (
            _is_on_device(tensor) and "cuda" in (process.device_type, *process.aliases)
        ),
        Tensor.get_device: lambda tensor: _device_of(tensor).index if _is_on_device(tensor) else -1,
        Tensor.is_pinned: memory.is_pinned,
        Tensor.pin_memory: lambda tensor: pin(tensor.clone()),
    }.items()
}

"""The dispatch mode, which sees every operator, checks its inputs and tags its outputs."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from strict_device import collectives
from strict_device.arithmetic import on_device
from strict_device.launches import launch
from strict_device.memory import HOST, Place, place_of, put, require_resident, tensors_in
from strict_device.state import Refused, process, thread
from strict_device.waits import require_arrived, transfer, wait

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
COPIES = {"copy_", "_foreach_copy_"}
# These take the shape and dtype of their input, and never touch its values.
SHAPE_ONLY = {"set_", "resize_", "_has_compatible_shallow_copy_type", "is_same_size"}
TAKE_A_HOST_SCALAR = {*INDEXING, "fill_", "masked_fill", "masked_fill_", "index_fill_"}
OTHER_WAITS = {"_linalg_check_errors"}
# These are views that their schemas do not declare, or only reserve memory.
NO_KERNEL = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "wait_tensor"}
NO_KERNEL |= {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(frozen=True)
class Traits:
    name: str
    is_composite: bool
    reads_values: bool
    takes_host_scalars: bool
    has_new_outputs: bool
    waits: bool
    launches: bool


@cache
def traits_of(operator: OpOverload) -> Traits:
    name, tags, schema = operator._opname, operator.tags, operator._schema
    has_kernel = operator.has_kernel_for_dispatch_key
    is_factory = name.startswith("new_") or name.endswith("_like")
    depends_on_data = (
        torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
    )
    return Traits(
        name,
        is_composite=operator.namespace == "aten"
        and has_kernel(DispatchKey.CompositeImplicitAutograd)
        and not has_kernel(DispatchKey.CPU),
        reads_values=not (operator.is_view or is_factory or name in SHAPE_ONLY),
        takes_host_scalars=torch.Tag.pointwise in tags
        or name in TAKE_A_HOST_SCALAR
        or name.startswith("_foreach_"),
        has_new_outputs=all(result.alias_info is None for result in schema.returns),
        waits=(depends_on_data and name not in INDEXING) or name in OTHER_WAITS,
        launches=operator.namespace != "profiler"
        and not (operator.is_view or torch.Tag.inplace_view in tags)
        and name not in SHAPE_ONLY | NO_KERNEL,
    )


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler in every process

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor unwraps itself, and its shard comes back here
        with torch._C.DisableTorchFunction():
            if operator.namespace == "c10d":
                return collectives.run(operator, args, kwargs)
            if operator.namespace == "_c10d_functional":
                collectives.check_functional(operator, args)
            if traits_of(operator).is_composite:  # inference mode leaves these whole
                with self:
                    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return _run(operator, args, kwargs)


def _run(operator: OpOverload, args: tuple, kwargs: dict):
    traits = traits_of(operator)
    if not (traits.reads_values or traits.has_new_outputs):
        return operator(*args, **kwargs)
    inputs = tensors_in((*args, *kwargs.values()))
    places = [place_of(tensor) for tensor in inputs]
    device = next((place for place in places if place and place != HOST), None)
    place = device or (HOST if HOST in places and not _has_unplaced(inputs, places) else None)
    if traits.reads_values:
        for tensor in inputs:
            require_resident(tensor, traits.name)
            if not device:
                require_arrived(tensor, traits.name)
        if device:
            _check(traits, operator, args, kwargs, inputs, device)
    compute = on_device(operator) if device else operator
    if traits.has_new_outputs:
        place = thread.target or place
    if traits.launches and (place != HOST or (device and traits.reads_values)):
        launch(traits.name)
    if thread.graph is not None and (device or place != HOST):
        result = thread.graph.record(operator, compute, args, kwargs, traits.has_new_outputs)
    else:
        result = compute(*args, **kwargs)
    if traits.has_new_outputs:
        for tensor in tensors_in([result]):
            put(tensor, place)
        thread.made_unplaced |= place is None
    elif inputs and places[0] is None and traits.name not in COPIES:
        put(inputs[0], place)
    if place and place != HOST:
        for rule in process.rules:
            rule(traits.name, args, result)
    return result


def _has_unplaced(inputs: list[Tensor], places: list[Place]) -> bool:
    """Tells whether the only host inputs are scalars, which say nothing of the others' place."""
    return None in places and not any(
        place == HOST and tensor.ndim for tensor, place in zip(inputs, places, strict=True)
    )


def _check(
    traits: Traits,
    operator: OpOverload,
    args: tuple,
    kwargs: dict,
    inputs: list[Tensor],
    device: torch.device,
) -> None:
    name = traits.name
    if name in COPIES:
        non_blocking = bool(args[2]) if len(args) > 2 else kwargs.get("non_blocking", False)
        for target, source in zip(tensors_in(args[:1]), tensors_in(args[1:2]), strict=True):
            transfer(source, place_of(source), target, place_of(target), non_blocking)
        return
    if name in INDEXING and place_of(args[0]) != HOST:
        for index in tensors_in(args[1]):
            if place_of(index) == HOST:  # the device takes these, after copying them
                wait("upload")
                inputs = [tensor for tensor in inputs if tensor is not index]
            elif index.dtype == torch.bool:
                wait("mask")
    written = args[0] if operator._schema.is_mutable else None
    for tensor in inputs:
        place = place_of(tensor)
        is_scalar = place == HOST and not tensor.ndim and tensor is not written
        if place not in (device, None) and not (is_scalar and traits.takes_host_scalars):
            raise Refused(
                f"Expected all tensors to be on the same device, but {name} got {device} "
                f"and {place}."
            )
    if traits.waits and kwargs.get("output_size") is None:
        wait("item" if name == "_local_scalar_dense" else name)

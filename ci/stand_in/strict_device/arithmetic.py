"""The operators whose arithmetic on a device differs from the CPU's."""

import os
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch._ops import OpOverload

from strict_device.state import require

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "_grouped_mm"}
_shuffling = torch.Generator().manual_seed(os.getpid())


@cache
def on_device(operator: OpOverload) -> Callable:
    if operator._opname in PRODUCTS and operator._overloadname == "default":
        return partial(_product, operator)
    if operator._opname in ("scatter_add", "scatter_add_") and operator._overloadname == "default":
        return partial(_atomic_scatter_add, operator)
    return operator


def _product(operator: OpOverload, *args, **kwargs) -> Tensor:
    """Sums bfloat16 products in float32, as a device does. Most CPUs are also faster so."""
    factors = [x for x in args[:3] if isinstance(x, Tensor)][
        : 3 if "add" in operator._opname else 2
    ]
    require(all(x.is_floating_point() for x in factors), "matrix products take no integers")
    if any(x.dtype != torch.bfloat16 for x in factors):
        return operator(*args, **kwargs)
    return operator(*(x.float() for x in factors), *args[len(factors) :], **kwargs).bfloat16()


def _atomic_scatter_add(
    operator: OpOverload, total: Tensor, axis: int, index: Tensor, terms: Tensor
) -> Tensor:
    """Adds bfloat16 terms in a new order each time, rounding after each, as atomic additions do."""
    if total.dtype != torch.bfloat16 or not index.ndim:
        return operator(total, axis, index, terms)
    order = torch.randperm(index.shape[axis], generator=_shuffling)
    return operator(total, axis, index.index_select(axis, order), terms.index_select(axis, order))

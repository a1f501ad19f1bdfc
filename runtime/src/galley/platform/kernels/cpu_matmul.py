"""float32 matrix products, each by the library and in the layout that is fastest for its shape."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from galley.platform.sampling import is_sampling

FEW_ROWS = 128
VECTOR_ROWS = 8  # 27 rows take half as long again as 32
# Below these, oneDNN's cost for each call and for each new shape outweighs its speed.
ONEDNN_OUTPUTS, ONEDNN_WEIGHTS = 768, 2**16
BLOCK_OUTPUTS = 1024
CACHED_SHAPES = 64
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def _mkl_is_held_back() -> bool:
    """MKL uses AVX-512 only on Intel's processors; on others oneDNN is up to twice as fast.

    Not found by timing them, since a resumed run must round as the first one did.
    """
    if not HAS_ONEDNN or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    description = Path("/proc/cpuinfo")
    return description.exists() and "GenuineIntel" not in description.read_text()


PREFERS_ONEDNN = _mkl_is_held_back()


def bound_kernel_caches() -> None:
    """Before the first product. Each count of rows is a new shape, and 1,024 would take a GiB."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(CACHED_SHAPES))


def fast_linear(rows: Tensor, weight: Tensor) -> Tensor:
    count = rows.numel() // weight.shape[1]
    # Only for the sampler: on one batch a reference must round as the policy, or there is a KL.
    if is_sampling() and 1 < count <= FEW_ROWS and weight.dtype == torch.float32:
        return _streaming(rows.reshape(count, -1), weight).view(*rows.shape[:-1], -1)
    if trains_on_onednn(rows, weight):
        output: Tensor = _OnednnLinear.apply(rows, weight)
        return output
    return linear(rows, weight)


def trains_on_onednn(rows: Tensor, weight: Tensor) -> bool:
    is_large = weight.numel() >= ONEDNN_WEIGHTS and rows.numel() > FEW_ROWS * weight.shape[1]
    return PREFERS_ONEDNN and is_large and rows.dtype == torch.float32


def add_in_blocks(total: Tensor, output_grad: Tensor, rows: Tensor) -> None:
    """oneDNN cannot add in place, and a head's whole gradient is too large to hold twice."""
    blocks = zip(total.split(BLOCK_OUTPUTS), output_grad.split(BLOCK_OUTPUTS, 1), strict=True)
    for block, own_grad in blocks:
        block += _weight_gradient(own_grad, rows)


def _streaming(rows: Tensor, weight: Tensor) -> Tensor:
    """With few rows, reading the weight is the cost. On the left, it is not repacked.

    The result is then transposed in memory, which is also how the next product wants it.
    """
    count, is_wide = len(rows), len(rows) > VECTOR_ROWS // 2
    missing = -count % VECTOR_ROWS if is_wide else 0
    is_large = weight.numel() >= ONEDNN_WEIGHTS if PREFERS_ONEDNN else len(weight) >= ONEDNN_OUTPUTS
    if HAS_ONEDNN and is_wide and is_large:
        columns = pad(rows.T, (0, missing)) if missing else rows.T
        product = _onednn(weight, columns.contiguous().T)
    else:
        rows = pad(rows, (0, 0, 0, missing)) if missing else rows
        product = torch.mm(weight, rows.T if count > VECTOR_ROWS else rows.contiguous().T)
    return (product[:, :count] if missing else product).T


def _onednn(rows: Tensor, weight: Tensor) -> Tensor:
    """`weight` may be transposed in memory; `rows` are copied if they are."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product


def _weight_gradient(output_grad: Tensor, rows: Tensor) -> Tensor:
    return _onednn(output_grad.T, rows.contiguous().T)


class _OnednnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _onednn(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        weight_grad = _weight_gradient(grad.flatten(0, -2), rows.flatten(0, -2))
        return _onednn(grad, weight.T), weight_grad

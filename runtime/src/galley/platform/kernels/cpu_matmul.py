"""Runs each float32 matrix product by the library and in the layout that suits its shape."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.backends import mkldnn
from torch.nn.functional import linear, pad

from galley.platform.kernels.recompute import Origin, origin_of
from galley.platform.sampling import is_sampling

FEW_ROWS = 128
VECTOR_ROWS = 8  # 27 rows take half as long again as 32
# Below these, oneDNN's cost for each call and for each new shape outweighs its speed.
ONEDNN_WEIGHTS, ONEDNN_WEIGHTS_ON_AVX2 = 2**16, 2**19
BLOCK_OUTPUTS = 1024
STREAMED_OUTPUTS = 128
CACHED_SHAPES = 64
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def _mkl_ignores_avx512() -> bool:
    """True on AVX-512 CPUs that are not Intel's, where oneDNN is up to twice as fast as MKL.

    The libraries are not timed, since a resumed run must round as the first one did.
    """
    if not HAS_ONEDNN or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    description = Path("/proc/cpuinfo")
    return description.exists() and "GenuineIntel" not in description.read_text()


PREFERS_ONEDNN = _mkl_ignores_avx512()


def bound_kernel_caches() -> None:
    """Limits oneDNN's caches, where 1,024 shapes take a GiB. Call it before any product."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(CACHED_SHAPES))


def fast_linear(rows: Tensor, weight: Tensor) -> Tensor:
    count = rows.numel() // weight.shape[1]
    # Only the sampler takes this path. A reference must round as the policy does, or KL is not 0.
    if is_sampling() and 0 < count <= FEW_ROWS and weight.dtype == torch.float32:
        return _streaming(rows.reshape(count, -1), weight).view(*rows.shape[:-1], -1)
    # Computing the norms' and SwiGLU's outputs again saves a third of a layer's activations.
    origin = origin_of(rows)
    if origin.inputs[0] is rows and not trains_on_onednn(rows, weight):
        return linear(rows, weight)
    output: Tensor = _Linear.apply(rows, weight, origin)
    return output


def trains_on_onednn(rows: Tensor, weight: Tensor) -> bool:
    is_large = weight.numel() >= ONEDNN_WEIGHTS and rows.numel() > FEW_ROWS * weight.shape[1]
    return PREFERS_ONEDNN and is_large and rows.dtype == torch.float32 and bool(mkldnn.enabled)


def add_in_blocks(total: Tensor, output_grad: Tensor, rows: Tensor) -> None:
    """Adds a weight gradient in blocks: oneDNN cannot add in place, and a copy is too large."""
    blocks = zip(total.split(BLOCK_OUTPUTS), output_grad.split(BLOCK_OUTPUTS, 1), strict=True)
    for block, own_grad in blocks:
        block += _weight_gradient(own_grad, rows)


def _streaming(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiplies a few rows by a weight. `linear` would spend most of its time repacking it."""
    count, (outputs, inputs) = rows.shape[0], weight.shape
    is_large = outputs * inputs >= (ONEDNN_WEIGHTS if PREFERS_ONEDNN else ONEDNN_WEIGHTS_ON_AVX2)
    if HAS_ONEDNN and mkldnn.enabled and is_large and count > VECTOR_ROWS // 2:
        # The result is transposed in memory, which is also how the next product wants it.
        missing = -count % VECTOR_ROWS
        columns = pad(rows.T, (0, missing)) if missing else rows.T
        product = _onednn(weight, columns.contiguous().T)
        return (product[:, :count] if missing else product).T
    # In a batch of products, each thread reads blocks of its own.
    block = math.gcd(outputs, STREAMED_OUTPUTS)
    block = block if block >= 2 * VECTOR_ROWS else outputs
    blocks = weight.reshape(-1, block, inputs).mT
    product = torch.bmm(rows.expand(outputs // block, count, inputs), blocks)
    return product.transpose(0, 1).reshape(count, outputs)


def _onednn(rows: Tensor, weight: Tensor) -> Tensor:
    """Returns `rows @ weight.T`. A transposed `weight` is read in place, but `rows` are copied."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product


def _weight_gradient(output_grad: Tensor, rows: Tensor) -> Tensor:
    return _onednn(output_grad.T, rows.contiguous().T)


class _Linear(torch.autograd.Function):
    """Multiplies by either library, and keeps only the `origin` of its rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, origin: Origin) -> Tensor:
        ctx.on_onednn, trains = trains_on_onednn(rows, weight), ctx.needs_input_grad[1]
        ctx.make_rows = origin.add_reader() if trains else None
        ctx.save_for_backward(weight, *(origin.inputs if trains else ()))
        # oneDNN returns a view, and autograd would not let LoRA add to one in place.
        return _onednn(rows, weight).detach() if ctx.on_onednn else linear(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (weight, *inputs), weight_grad = ctx.saved_tensors, None
        if inputs:
            flat, rows = grad.flatten(0, -2), ctx.make_rows(inputs).flatten(0, -2)
            weight_grad = _weight_gradient(flat, rows) if ctx.on_onednn else flat.T @ rows
        return _onednn(grad, weight.T) if ctx.on_onednn else grad @ weight, weight_grad, None

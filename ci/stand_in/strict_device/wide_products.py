"""cuBLAS's products with an `out_dtype`, which torch has for CUDA only."""

import torch

from strict_device.state import require

_library = torch.library.Library("aten", "IMPL")


def serve_wide_products() -> None:
    _library.impl("mm.dtype", _mm, "CPU")
    _library.impl("addmm.dtype_out", _addmm, "CPU")


def _mm(left, right, out_dtype):
    require(left.dtype == right.dtype, "a product's factors have one dtype")
    require(out_dtype in (left.dtype, torch.float32), "out_dtype is the factors' or float32")
    return (left.float() @ right.float()).to(out_dtype)


def _addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    require(total.dtype == out.dtype == out_dtype, "the sum and the output have the out_dtype")
    return out.copy_(beta * total + alpha * _mm(left, right, out_dtype))

"""Holds Galley's own Triton kernels, each behind a function that launches it once.

A function writes to its first argument. Every tensor's last axis has a stride of 1. Row numbers
are widened to 64 bits before they meet a stride, and all arithmetic is in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

# All of these kernels are bound by memory, so a thread only needs a few 16-byte loads in flight.
LOGITS_TILE, LOGITS_WARPS = 4096, 8
SWIGLU_ROWS, SWIGLU_COLUMNS = 8, 256
ROTARY_HEADS = 16


def softmax_sums(sums: Tensor, logits: Tensor, scale: float) -> None:
    """Writes each row's largest logit, and its sums of exp(s) and s * exp(s).

    Here s is (logits - largest) * scale.
    """
    rows, width = logits.shape
    _softmax_sums[(rows,)](
        sums,
        sums.stride(0),
        logits,
        logits.stride(0),
        width,
        scale,
        TILE=LOGITS_TILE,
        num_warps=LOGITS_WARPS,
    )


@triton.jit
def _softmax_sums(
    sums: tl.tensor,
    sums_stride: int,
    logits: tl.tensor,
    stride: int,
    width: int,
    scale: float,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    largest = tl.load(logits).to(tl.float32)
    total, moment = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        inside = columns < width
        tile = tl.load(logits + columns, mask=inside, other=float("-inf")).to(tl.float32)
        raised = tl.maximum(largest, tl.max(tile, 0))
        # Subtracting first keeps s at exactly 0 for the largest logit, however large that is.
        shifted = tl.where(inside, (tile - raised) * scale, 0.0)
        weights = tl.where(inside, tl.exp(shifted), 0.0)
        shift = (largest - raised) * scale
        share = tl.exp(shift)
        moment = share * moment + (share * shift) * total + weights * shifted
        total = share * total + weights
        largest = raised
    sums += row * sums_stride
    tl.store(sums, largest)
    tl.store(sums + 1, tl.sum(total, 0))
    tl.store(sums + 2, tl.sum(moment, 0))


def logit_gradient(
    logits: Tensor,
    scale: float,
    largest: Tensor,
    constant: Tensor,
    slope: Tensor,
    at_target: Tensor,
    targets: Tensor,
) -> None:
    """Overwrites the logits with exp(s) * (constant + slope * s), plus `at_target` at targets."""
    rows, width = logits.shape
    _logit_gradient[(rows, triton.cdiv(width, LOGITS_TILE))](
        logits,
        logits.stride(0),
        width,
        scale,
        largest,
        constant,
        slope,
        at_target,
        targets,
        TILE=LOGITS_TILE,
        num_warps=LOGITS_WARPS,
    )


@triton.jit
def _logit_gradient(
    logits: tl.tensor,
    stride: int,
    width: int,
    scale: float,
    largest: tl.tensor,
    constant: tl.tensor,
    slope: tl.tensor,
    at_target: tl.tensor,
    targets: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, inside = logits + row * stride + columns, columns < width
    tile = tl.load(places, mask=inside, other=0.0).to(tl.float32)
    shifted = tl.where(inside, (tile - tl.load(largest + row)) * scale, 0.0)
    grad = tl.exp(shifted) * (tl.load(constant + row) + tl.load(slope + row) * shifted)
    grad += tl.where(columns == tl.load(targets + row), tl.load(at_target + row), 0.0)
    tl.store(places, grad.to(logits.dtype.element_ty), mask=inside)


def swiglu(output: Tensor, gate: Tensor, up: Tensor) -> None:
    """Writes silu(gate) * up. The output is contiguous."""
    _swiglu[_swiglu_grid(gate)](
        output,
        gate,
        gate.stride(0),
        up,
        up.stride(0),
        *gate.shape,
        ROWS=SWIGLU_ROWS,
        COLUMNS=SWIGLU_COLUMNS,
    )


def swiglu_gradient(
    gradients: tuple[Tensor, Tensor], grad: Tensor, gate: Tensor, up: Tensor
) -> None:
    """Writes the gradients of gate and up, which have the same strides. `grad` is contiguous."""
    _swiglu_gradient[_swiglu_grid(gate)](
        *gradients,
        gradients[0].stride(0),
        grad,
        gate,
        gate.stride(0),
        up,
        up.stride(0),
        *gate.shape,
        ROWS=SWIGLU_ROWS,
        COLUMNS=SWIGLU_COLUMNS,
    )


def _swiglu_grid(gate: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(gate), SWIGLU_ROWS), triton.cdiv(gate.shape[1], SWIGLU_COLUMNS)


@triton.jit(do_not_specialize=["height"])
def _swiglu(
    output: tl.tensor,
    gates: tl.tensor,
    gate_stride: int,
    ups: tl.tensor,
    up_stride: int,
    height: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < height) & (columns < width)
    gate = tl.load(gates + rows * gate_stride + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + rows * up_stride + columns, mask=inside, other=0.0).to(tl.float32)
    result = gate / (1 + tl.exp(-gate)) * up
    tl.store(output + rows * width + columns, result.to(output.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["height"])
def _swiglu_gradient(
    gate_grads: tl.tensor,
    up_grads: tl.tensor,
    grads_stride: int,
    grads: tl.tensor,
    gates: tl.tensor,
    gate_stride: int,
    ups: tl.tensor,
    up_stride: int,
    height: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < height) & (columns < width)
    grad = tl.load(grads + rows * width + columns, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gates + rows * gate_stride + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + rows * up_stride + columns, mask=inside, other=0.0).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-gate))
    of_gate, of_up = grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid
    places = rows * grads_stride + columns
    tl.store(gate_grads + places, of_gate.to(gate_grads.dtype.element_ty), mask=inside)
    tl.store(up_grads + places, of_up.to(up_grads.dtype.element_ty), mask=inside)


def rotary(output: Tensor, heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> None:
    """Rotates [tokens, heads, dim], backwards if `direction` is -1. The output is contiguous."""
    tokens, count, width = heads.shape
    half = cos.shape[1] // 2
    _rotary[(triton.cdiv(tokens * count, ROTARY_HEADS),)](
        output,
        heads,
        heads.stride(0),
        heads.stride(1),
        cos,
        cos.stride(0),
        sin,
        sin.stride(0),
        direction,
        tokens,
        count,
        WIDTH=width,
        HALF=half,
        HALF_TILE=triton.next_power_of_2(half),
        REST_TILE=triton.next_power_of_2(max(width - 2 * half, 1)),
        HEADS=ROTARY_HEADS,
    )


@triton.jit(do_not_specialize=["tokens"])
def _rotary(
    output: tl.tensor,
    heads: tl.tensor,
    token_stride: int,
    head_stride: int,
    cosines: tl.tensor,
    cos_stride: int,
    sines: tl.tensor,
    sin_stride: int,
    direction: float,
    tokens: int,
    count: int,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
    REST_TILE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    number = (tl.program_id(0) * HEADS + tl.arange(0, HEADS))[:, None]
    token, head = (number // count).to(tl.int64), (number % count).to(tl.int64)
    source = heads + token * token_stride + head * head_stride
    target = output + number.to(tl.int64) * WIDTH
    columns = tl.arange(0, HALF_TILE)[None, :]
    inside = (token < tokens) & (columns < HALF)
    first = tl.load(source + columns, mask=inside).to(tl.float32)
    second = tl.load(source + HALF + columns, mask=inside).to(tl.float32)
    cos = tl.load(cosines + token * cos_stride + columns, mask=inside).to(tl.float32)
    sin = tl.load(sines + token * sin_stride + columns, mask=inside).to(tl.float32) * direction
    to_first, to_second = first * cos - second * sin, second * cos + first * sin
    tl.store(target + columns, to_first.to(output.dtype.element_ty), mask=inside)
    tl.store(target + HALF + columns, to_second.to(output.dtype.element_ty), mask=inside)
    if WIDTH > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, REST_TILE)[None, :]
        unrotated = (token < tokens) & (rest < WIDTH)
        tl.store(target + rest, tl.load(source + rest, mask=unrotated), mask=unrotated)

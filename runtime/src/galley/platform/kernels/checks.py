"""Compares a fused kernel's values and gradients with the portable one's, in float32."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from galley.platform.kernels.head import HeadTask
from galley.platform.kernels.recurrent import DecayWeights
from galley.platform.kernels.segments import Segments
from galley.platform.kernels.table import PORTABLE, Kernel

# These limit the largest difference over the largest value. bfloat16 has steps of 0.8%.
LIMITS = {torch.bfloat16: 3e-2, torch.float32: 1e-4}
WIDTH = 128
LARGE_VOCABULARY = 248_320
HEAD_WIDTHS = (128, 256)  # flash attention has a kernel for each


@dataclass(frozen=True)
class Case:
    inputs: Sequence[Tensor]
    """These are cast to the dtype under test, and differentiated unless listed in `constant`."""
    rest: Sequence[Any] = ()
    precise: Sequence[int] = ()
    """Lists the inputs that the model keeps in float32."""
    constant: Sequence[int] = ()
    counted: Tensor | None = None
    """Marks the rows of the output to compare. None compares all."""
    call: Callable[..., Any] = operator.call
    """Gets the kernel, the inputs and the rest, for a kernel that takes them in another form."""
    updated: int | None = None
    """Names the state that a decode step updates. It is compared in place of gradients."""


@dataclass(frozen=True)
class Check:
    passed: bool
    details: str


def check_kernel(
    operation: str, kernel: Kernel, device: torch.device, dtype: torch.dtype, lengths: Sequence[int]
) -> Check:
    """Runs the operation's cases at each number of tokens. A kernel that raises has failed."""
    try:
        errors = {
            length: max(
                _error(case, kernel.function, PORTABLE[operation].function, device, dtype)
                for case in _cases(operation, length)
            )
            for length in lengths
        }
    except Exception as error:
        return Check(False, f"{kernel.name}: {error!r}")
    worst, limit = max(errors, key=errors.__getitem__), LIMITS[dtype]
    details = f"{kernel.name}: error {errors[worst]:.1e} at {worst} tokens, limit {limit:g}"
    return Check(errors[worst] <= limit, details)


def _error(
    case: Case,
    fused: Callable[..., Any],
    portable: Callable[..., Any],
    device: torch.device,
    dtype: torch.dtype,
) -> float:
    rounded = [x if n in case.precise else x.to(dtype) for n, x in enumerate(case.inputs)]
    expected = _results(case, portable, [x.float() for x in rounded], torch.device("cpu"))
    actual = _results(case, fused, rounded, device)
    errors = [(a - e).abs().max() / e.abs().max() for a, e in zip(actual, expected, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def _results(
    case: Case, function: Callable[..., Any], inputs: list[Tensor], device: torch.device
) -> list[Tensor]:
    if case.updated is not None:
        inputs = [x.to(device, copy=True) for x in inputs]
        with torch.no_grad():
            output = case.call(function, *inputs, *case.rest)
        return [output.float().cpu(), inputs[case.updated].float().cpu()]
    inputs = [
        x.detach().to(device).requires_grad_(n not in case.constant) for n, x in enumerate(inputs)
    ]
    rest = [replace(x, device=device) if isinstance(x, Segments) else x for x in case.rest]
    rest = [x.to(device) if isinstance(x, Tensor) else x for x in rest]
    output = case.call(function, *inputs, *rest)
    output = (output[0] if isinstance(output, tuple) else output).float().cpu()
    output = output if case.counted is None else output[case.counted]
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(output, [x for x in inputs if x.requires_grad], weights)
    return [output.detach(), *(gradient.float().cpu() for gradient in gradients)]


def _scored(
    head: Callable[..., Any], hidden: Tensor, weight: Tensor, temperature: float, used: int
) -> Tensor:
    """Scores a target for each row in two chunks, so that the weight's gradient is accumulated."""
    rows = torch.arange(len(hidden), device=hidden.device)
    targets = rows * (used - 1) // (len(hidden) - 1)
    task = HeadTask(rows, targets, temperature, len(hidden) // 2 + 1, used)
    return torch.stack(head(hidden, weight, task))


def _cases(operation: str, length: int) -> list[Case]:
    generator = torch.Generator().manual_seed(length)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    # The row holds a tree of three levels, in which one path ends at `length`, and lone segments.
    packed = Segments((length - 70, 2, 68, 9, 1, 3, length), (None, 0, 1, 1, 0, None, None))
    tokens = sum(packed.lengths)
    if operation == "attention":
        padded = Segments((length, length), (None, None), padding=(0, length // 3))
        real = torch.arange(2 * length) < 2 * length - length // 3
        return [
            Case([random(sum(s.lengths), h, width) for h in (4, 2, 2)], (s, 0.07), counted=counted)
            for width in HEAD_WIDTHS
            for s, counted in ((packed, None), (padded, real))
        ]
    if operation == "convolution":
        row, weight = random(tokens, WIDTH + 16), random(WIDTH + 16, 4)
        return [Case([row, weight], (packed, silu)) for silu in (True, False)]
    if operation == "convolution step":
        inputs = [random(3, WIDTH + 16), random(WIDTH + 16, 4), random(3, WIDTH + 16, 4)]
        return [Case(inputs, (silu,), updated=2) for silu in (True, False)]
    if operation == "delta rule":
        prepared, raw = _delta_rule_inputs(random, tokens)
        # The decay's weights are constant here. Their gradients are sums that nearly cancel, so
        # rounding alone could pass the limit. The steps' gradient has each term of those sums.
        return [
            Case(prepared, (packed,), (3,)),
            Case(raw, (packed,), constant=(5, 6), call=_with_decay_weights),
        ]
    if operation == "delta rule step":
        prepared, raw = _delta_rule_inputs(random, 2)
        return [
            Case([*prepared, random(2, 1, WIDTH, WIDTH)], precise=(3, 5), updated=5),
            Case([*raw, random(2, 4, WIDTH, WIDTH)], (), (7,), call=_with_decay_weights, updated=7),
        ]
    if operation == "gated norm":
        return [Case([random(length, 2, WIDTH), random(length, 2, WIDTH), random(WIDTH)], (0.1,))]
    if operation == "experts":
        counts = torch.tensor([length - 40, 0, 39, 1])
        return [Case([random(length, WIDTH), random(4, 2 * WIDTH, WIDTH)], (counts,))]
    if operation == "head":
        return [
            Case([random(rows, width), random(tokens, width) * width**-0.5], rest, call=_scored)
            for rows, tokens, width, rest in (
                (length, 4999, WIDTH, (0.7, 4900)),
                (3, LARGE_VOCABULARY, 8, (1.0, LARGE_VOCABULARY)),
            )
        ]
    if operation == "permute":
        return [Case([random(length, WIDTH)], (random(length, 32).topk(8).indices,))]
    if operation == "unpermute":
        places = torch.randperm(8 * length, generator=generator)
        return [Case([random(8 * length, WIDTH), random(length, 8).softmax(1)], (places,))]
    if operation == "rotary":
        angles = (random(length, half).repeat(1, 2) for half in (WIDTH // 2, WIDTH // 8))
        return [Case([random(length, 4, WIDTH), a.cos(), a.sin()], constant=(1, 2)) for a in angles]
    if operation == "norm":
        return [Case([random(length, 4, WIDTH), random(WIDTH)], (0.1,))]
    if operation == "swiglu":
        return [Case([random(length, WIDTH) for _ in range(parts)]) for parts in (1, 2)]
    raise KeyError(f"There is no case for the operation {operation}.")


def _delta_rule_inputs(
    random: Callable[..., Tensor], tokens: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns prepared columns, and raw ones with their decay's weights. Both decay slowly."""
    query, key = (normalize(random(tokens, 1, WIDTH), dim=-1) for _ in range(2))
    gates = [-0.02 * random(tokens, 1).abs(), random(tokens, 1).sigmoid()]
    raw = [random(tokens, heads, WIDTH) for heads in (2, 2, 4)]
    raw += [random(tokens, 4), random(tokens, 4), random(4) / 2 - 2, random(4) / 2 - 2]
    return [query, key, random(tokens, 1, WIDTH), *gates], raw


def _with_decay_weights(kernel: Callable[..., Any], *arguments: Any) -> Any:
    *columns, a_log, dt_bias, segments_or_state = arguments
    return kernel(*columns, segments_or_state, DecayWeights(a_log, dt_bias))

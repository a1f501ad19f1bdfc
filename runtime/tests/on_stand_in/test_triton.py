"""Galley's own Triton kernels, against formulas in float64.

With `--real-fla` they run under Triton's interpreter. Otherwise this tests their stand-ins.
"""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import galley
from galley.packing import log_probs
from galley.plan import pass_memory
from galley.platform.kernels import pointwise
from galley.platform.kernels.checks import check_kernel
from galley.platform.kernels.head import HeadTask
from galley.run.inputs import open_source
from galley.trainer.adaptation import CHECKED_TOKENS, adapt
from strict_device.kernels import calls
from support.models import start_trainer

pytestmark = pytest.mark.gpu
IS_INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
VOCABULARY, TEMPERATURE = 9001, 0.7  # two of the kernels' tiles, and a part of a third
either_dtype = pytest.mark.parametrize("dtype", LIMITS, ids=str)


def assert_agree(ours, exact, inputs, device, dtype):
    """Compares two functions' values and gradients, on inputs that `dtype` holds exactly."""
    results = []
    for function, place in ((ours, (device, dtype)), (exact, ("cpu", torch.float64))):
        leaves = [x.detach().to(dtype).to(*place).requires_grad_(x.requires_grad) for x in inputs]
        output = function(*leaves).cpu().double()
        mix = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        gradients = torch.autograd.grad(
            output, [x for x in leaves if x.requires_grad], mix.double()
        )
        results.append([output, *(gradient.cpu() for gradient in gradients)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).abs().max() <= LIMITS[dtype] * expected.abs().max()


def head_inputs(trains=True):
    torch.manual_seed(0)
    hidden = torch.randn(5, 16, requires_grad=True)
    weight = (torch.randn(VOCABULARY, 16) / 2).requires_grad_(trains)
    sources = torch.tensor([0, 0, 0, 1, 2, 4, 4])
    return [hidden, weight], sources, torch.tensor([0, 4095, 4096, 4999, 7, 7, 3000])


def exact_head(hidden, weight, sources, targets, dtype, support=None):
    logits = hidden[sources] @ weight.T
    logits = logits + (logits.to(dtype) - logits).detach()  # the sampler's product is rounded too
    if support is not None:
        outside = logits < logits.sort(descending=True).values.gather(1, support[:, None] - 1)
        outside[range(len(targets)), targets] = False
        logits = logits.masked_fill(outside, -1e9)
    distribution = torch.distributions.Categorical(logits=logits / TEMPERATURE)
    return torch.stack([distribution.log_prob(targets), distribution.entropy()])


@either_dtype
@pytest.mark.parametrize("case", ["whole", "padded", "truncated", "frozen", "no entropy"])
def test_the_head_agrees_with_the_formula(platform, device, monkeypatch, dtype, case):
    monkeypatch.setattr(pass_memory, "DEVICE_LOGIT_CHUNK", 4 * VOCABULARY)
    inputs, sources, targets = head_inputs(trains=case != "frozen")
    used = 5000 if case == "padded" else VOCABULARY
    support = torch.tensor([1, 2, 50, 3, 9001, 1, 7]) if case == "truncated" else None
    outputs = 1 if case == "no entropy" else 2

    def ours(hidden, weight):
        indices = (x if x is None else x.to(device) for x in (sources, targets, support))
        both = log_probs.token_log_probs(
            platform, hidden, weight, *indices, TEMPERATURE, vocabulary=used
        )
        return torch.stack(both[:outputs])

    def exact(hidden, weight):
        return exact_head(hidden, weight[:used], sources, targets, dtype, support)[:outputs]

    calls.clear()
    assert_agree(ours, exact, inputs, device, dtype)
    assert calls.total() == 2 * (4 if case == "truncated" else 2), "one a chunk in each pass"


def test_shards_of_the_vocabulary_exchange_one_tensor_for_all_chunks(platform, device):
    """The second shard ends in padding, and the third holds nothing else."""
    (inputs, sources, targets), size, used, sent = head_inputs(), 3000, 5000, []

    def shard(number, hidden, weight, from_all_shards):
        first = number * size
        task = HeadTask(sources.to(device), targets.to(device) - first, TEMPERATURE, chunk_rows=4)
        task = replace(task, used_columns=max(used - first, 0), from_all_shards=from_all_shards)
        return torch.stack(platform.head(hidden, weight[first : first + size], task))

    def ours(hidden, weight):
        for number in range(3):
            shard(number, hidden, weight, lambda own: sent.append(own) or own[None])
        first, *others = (shard(n, hidden, weight, lambda _: torch.stack(sent)) for n in range(3))
        return first + sum(other - other.detach() for other in others)

    def exact(hidden, weight):
        return exact_head(hidden, weight[:used], sources, targets, torch.float32)

    assert_agree(ours, exact, inputs, device, torch.float32)
    assert len(sent) == 3


@pytest.mark.parametrize("truncation", ["none", "support", "cutoff"])
def test_the_head_never_waits(platform, device, waits, monkeypatch, truncation):
    monkeypatch.setattr(pass_memory, "DEVICE_LOGIT_CHUNK", 400)
    hidden, weight = torch.randn(2, 100, 16, device=device).bfloat16().requires_grad_()
    rows = torch.arange(7, device=device)
    support = {"none": None, "support": rows + 1, "cutoff": log_probs.Cutoff(20, 0.9)}[truncation]
    waits()
    chosen, entropy = log_probs.token_log_probs(
        platform, hidden, weight, rows, rows, support, TEMPERATURE, vocabulary=90, max_support=7
    )
    (chosen + entropy).sum().backward()
    assert waits() == []


@either_dtype
@pytest.mark.parametrize(
    "views",
    [lambda x: [x], lambda x: [x[..., :300], x[..., 300:] * 2], lambda x: [x.mT[:, :20]] * 2],
    ids=["joined", "two strides", "transposed"],
)
def test_swiglu_agrees_with_the_formula(platform, device, dtype, views):
    torch.manual_seed(0)
    inputs = [(3 * torch.randn(1, 11, 600)).requires_grad_()]
    ours, exact = (lambda x, f=f: f(*views(x)).mT for f in (platform.swiglu, pointwise.swiglu))
    assert_agree(ours, exact, inputs, device, dtype)


@either_dtype
@pytest.mark.parametrize("rotated", [24, 10])
def test_rotary_agrees_with_the_formula_on_heads_cut_from_a_wider_row(
    platform, device, dtype, rotated
):
    torch.manual_seed(0)
    angles = torch.randn(7, rotated // 2).repeat(1, 2)
    inputs = [torch.randn(7, 5, 48, requires_grad=True), angles.cos(), angles.sin()]
    ours, exact = (
        lambda x, *tables, f=f: f(x[:, 1:4, 24:], *tables).transpose(0, 1)
        for f in (platform.rotary, pointwise.rotary)
    )
    assert_agree(ours, exact, inputs, device, dtype)


def test_a_graph_replays_a_kernel(platform, device):
    gate = torch.zeros(2, 8, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = platform.swiglu(gate)
    gate.fill_(2)
    graph.replay()
    torch.testing.assert_close(output.cpu(), pointwise.swiglu(gate.cpu()))


@pytest.mark.parametrize("operation", ["head", "rotary", "swiglu"])
def test_the_doctor_passes_each_kernel(platform, device, operation):
    kernel = platform.kernel(operation, torch.bfloat16)
    check = check_kernel(operation, kernel, device, torch.bfloat16, [CHECKED_TOKENS // 2 + 8])
    assert kernel.is_triton
    assert check.passed, check


@pytest.mark.skipif(IS_INTERPRETED, reason="it takes the interpreter long, and shows no more")
def test_a_run_does_without_a_kernel_that_fails_its_check(platform, tmp_path, monkeypatch):
    from galley.platform.kernels import triton_kernels

    source = open_source(galley.load_recipe("qwen3/tiny"), tmp_path / "model")
    workers, _ = start_trainer(source.folder)
    with monkeypatch.context() as broken:
        broken.setattr(triton_kernels, "logit_gradient", lambda logits, *terms: logits.zero_())
        slow = adapt(workers, source, "bfloat16").slow
    assert list(slow) == ["head"]
    assert "failed its check" in slow["head"]
    assert not platform.is_fused("head", torch.bfloat16)
    assert adapt(workers, source, "bfloat16").slow == {}


@pytest.mark.skipif(not IS_INTERPRETED, reason="needs --real-fla, which brings Triton")
def test_the_compiler_takes_every_kernel_for_ampere_and_hopper(tmp_path):
    """The interpreter accepts code that the compiler does not."""
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    del variables["GALLEY_STAND_IN"]
    script = Path(__file__).parents[1] / "support/compile_triton.py"
    result = subprocess.run(
        [sys.executable, "-P", script], env=variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    kernels = ("_softmax_sums", "_logit_gradient", "_swiglu", "_swiglu_gradient", "_rotary")
    assert set(result.stdout.splitlines()) == {f"{k} sm_{n}" for k in kernels for n in (80, 90)}

import subprocess
import sys
import weakref

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from galley import load_recipe
from galley.model.causal import CausalModel
from galley.ops.doctor.kernels import examine_kernels
from galley.ops.verify.comparison import verify
from galley.platform.cpu import CpuPlatform
from galley.platform.kernels import cpu_matmul
from galley.platform.kernels.blocked_attention import BlockedAttention
from galley.platform.kernels.cpu import KERNELS
from galley.platform.kernels.cpu_matmul import ONEDNN_WEIGHTS_ON_AVX2, fast_linear
from galley.platform.kernels.recompute import recomputable
from galley.platform.kernels.segments import Segments
from galley.platform.sampling import sampler_pass
from galley.run.inputs import open_source


def test_values_and_gradients_agree_with_the_portable_kernels():
    findings = list(examine_kernels(CpuPlatform(), lengths=(72, 513)))
    assert [finding.verdict for finding in findings] == ["ok"] * (len(KERNELS) + 1), findings
    assert findings[0].subject == "attention, bfloat16"


@pytest.fixture(params=[False, True], ids=["mkl", "onednn"])
def either_library(request, monkeypatch):
    if request.param and not cpu_matmul.HAS_ONEDNN:
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(cpu_matmul, "PREFERS_ONEDNN", request.param)
    monkeypatch.setattr(cpu_matmul, "ONEDNN_WEIGHTS", 1)


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("transposed", [False, True])
def test_training_products_and_their_gradients_equal_float64(transposed):
    outputs = cpu_matmul.BLOCK_OUTPUTS + 5
    rows, grad = torch.randn(1, 131, 56, requires_grad=True), torch.randn(1, 131, outputs)
    weight = (
        torch.randn(56, outputs).T if transposed else torch.randn(outputs, 56)
    ).requires_grad_()
    assert cpu_matmul.trains_on_onednn(rows, weight) == cpu_matmul.PREFERS_ONEDNN

    def with_gradients(output):
        return [output.float(), *torch.autograd.grad((output * grad).sum(), [rows, weight])]

    expected = with_gradients(rows.double() @ weight.double().T)
    actual = with_gradients(fast_linear(rows, weight))
    total = torch.ones(outputs, 56)
    CpuPlatform().add_weight_gradient(total, grad[0], rows.detach()[0])
    for ours, theirs in zip([*actual, total], [*expected, expected[2] + 1], strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("outputs", [40, 192, ONEDNN_WEIGHTS_ON_AVX2 // 56 + 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_with_few_rows_equal_float64(outputs, transposed):
    weight = torch.randn(outputs, 56)
    for count in (0, 1, 2, 4, 5, 8, 9, 27, 32, 128, 129):
        rows = torch.randn(56, count).T if transposed else torch.randn(1, count, 56)
        with sampler_pass():
            actual = fast_linear(rows, weight)
        expected = (rows.double() @ weight.double().T).float()
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.usefixtures("either_library")
def test_the_down_projection_does_not_keep_the_output_of_swiglu():
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(131, 96), (131, 96), (8, 96)]]
    gate, up, down = leaves
    inner = recomputable(CpuPlatform().swiglu, gate, up)
    output, reference = fast_linear(inner, down), weakref.ref(inner.untyped_storage())
    del inner
    assert reference() is None
    exact = (torch.nn.functional.silu(gate.double()) * up) @ down.double().T
    ours, theirs = (torch.autograd.grad(x.square().sum(), leaves) for x in (output, exact))
    for own, expected in zip(ours, theirs, strict=True):
        assert (own - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.usefixtures("either_library")
def test_projections_share_one_recomputation_of_their_norm_and_then_drop_it():
    shapes = [(131, 96), (96,), (96, 96), (32, 96), (200, 96)]
    hidden, scale, *weights = leaves = [torch.randn(s, requires_grad=True) for s in shapes]
    made = []

    def norm(*inputs):
        output = CpuPlatform().rms_norm(*inputs, 1e-6)
        made.append(weakref.ref(output.untyped_storage()))
        return output

    normed = recomputable(norm, hidden, scale)
    output = torch.cat([fast_linear(normed, weight) for weight in weights], 1)
    del normed
    assert [storage() for storage in made] == [None]
    ours = torch.autograd.grad(output.square().sum(), leaves)
    assert [storage() for storage in made] == [None, None]
    exact = torch.rms_norm(hidden.double(), [96], scale.double(), 1e-6)
    exact = exact @ torch.cat(weights).double().T
    for own, expected in zip(ours, torch.autograd.grad(exact.square().sum(), leaves), strict=True):
        assert (own - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("count", [27, 200])
def test_a_scoring_pass_rounds_as_a_training_one_does(count):
    rows, weight = torch.randn(count, 512), torch.randn(ONEDNN_WEIGHTS_ON_AVX2 // 512, 512)
    with torch.no_grad():
        scored = fast_linear(rows, weight)
    assert torch.equal(scored, fast_linear(rows, weight))


@pytest.mark.skipif(not cpu_matmul.HAS_ONEDNN, reason="this build of torch has no oneDNN")
@pytest.mark.parametrize(
    ("family", "keys", "product"),
    [
        ("qwen3_moe", [], "_weight_gradient"),
        ("qwen3_8", [], "_weight_gradient"),
        ("qwen3", ["lora.rank=4"], "_onednn"),  # a frozen base has no weight gradient
    ],
    ids=["qwen3_moe", "qwen3_8", "lora"],
)
def test_a_whole_models_gradient_on_onednn_is_that_of_transformers(
    family, keys, product, monkeypatch
):
    multiply, calls = getattr(cpu_matmul, product), []
    monkeypatch.setattr(cpu_matmul, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(cpu_matmul, "ONEDNN_WEIGHTS", 1)
    monkeypatch.setattr(cpu_matmul, "FEW_ROWS", 0)
    monkeypatch.setattr(cpu_matmul, product, lambda *a: calls.append(1) or multiply(*a))
    verdict = verify(load_recipe(f"{family}/tiny", ["model.trim=null", *keys]))
    assert verdict.passed, verdict
    assert calls


MANY_SHAPES = """
import psutil, torch
from galley.platform.cpu import CpuPlatform
from galley.platform.kernels import cpu_matmul
cpu_matmul.PREFERS_ONEDNN, platform = True, CpuPlatform()
platform.claim_device(0, 2)
weight = torch.ones(256, 256, requires_grad=True)
for count in range(130, 400):
    platform.linear(torch.ones(count, 256), weight).sum().backward()
    if count == 200:
        before = psutil.Process().memory_info().rss
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(not cpu_matmul.HAS_ONEDNN, reason="this build of torch has no oneDNN")
def test_memory_does_not_grow_with_each_new_count_of_rows():
    grown_mib = int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES]))
    assert grown_mib < 40


def test_attention_takes_values_of_another_width():
    inputs = (*torch.randn(2, 9, 2, 8), torch.randn(9, 2, 4), Segments((5, 4), (None, 0)), 0.3)
    torch.testing.assert_close(KERNELS["attention"].function(*inputs), BlockedAttention()(*inputs))


@pytest.mark.parametrize("change", [None, "norm", "feed-forward", "rotary"])
def test_only_modules_that_compute_the_same_are_replaced(change, tmp_path, monkeypatch):
    others = {
        "norm": (qwen3.Qwen3RMSNorm, "forward", lambda self, hidden: hidden * self.weight),
        "feed-forward": (
            qwen3.Qwen3MLP,
            "forward",
            lambda self, x: self.down_proj(self.up_proj(x)),
        ),
        "rotary": (qwen3, "rotate_half", lambda x: x.flip(-1)),
    }
    source = open_source(load_recipe("qwen3/tiny"), tmp_path / "model")
    if change:
        monkeypatch.setattr(*others[change])
    layer = CausalModel(source, CpuPlatform(), torch.float32).model.layers[0]
    modules = {"norm": layer.input_layernorm, "feed-forward": layer.mlp, "rotary": layer.self_attn}
    assert {name for name, module in modules.items() if "forward" not in vars(module)} == {
        change
    } - {None}


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_8"])
def test_the_shipped_families_pass_the_probes(family, tmp_path):
    source = open_source(load_recipe(f"{family}/tiny"), tmp_path / "model")
    model = CausalModel(source, CpuPlatform(), torch.float32)
    names = [type(m).__name__ for m in model.modules() if "forward" not in vars(m)]
    assert not [name for name in names if name.endswith(("RMSNorm", "MLP", "Attention"))]

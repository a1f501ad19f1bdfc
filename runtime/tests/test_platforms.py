"""The CUDA kernels' callers, recorded decoding, quirks and stacks, as far as a CPU shows them."""

import inspect
import re
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import varlen

from galley.doctor.kernels import examine_kernels
from galley.doctor.links import examine_links
from galley.family import Quirk, discovery
from galley.platform import PLATFORMS, pointwise
from galley.platform.cpu import CpuPlatform
from galley.platform.cuda import kernels
from galley.platform.kernel import Kernel, Missing
from support.runs import train

ROOT = Path(__file__).parents[2]
CPU = PLATFORMS["cpu"]


def plain_varlen(query, key, value, own, seen, most_own, most_seen, *, scale, window_size, **gqa):
    assert (window_size, own.dtype, seen.dtype) == ((-1, 0), torch.int32, torch.int32)
    assert (most_own, most_seen) == (own.diff().max(), seen.diff().max())
    outputs = []
    for (a, b), (c, d) in zip(pairwise(own.tolist()), pairwise(seen.tolist()), strict=True):
        heads = (x.transpose(0, 1).float() for x in (query[a:b], key[c:d], value[c:d]))
        visible = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c) - (b - a))
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(*heads, visible, scale=scale, **gqa).transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


def plain_fla(*columns, scale, cu_seqlens, initial_state=None, output_final_state=False):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    results = []
    for n, (a, b) in enumerate(pairwise(cu_seqlens.tolist())):
        query, *rest = (column[:, a:b] for column in columns)
        query = query.float() * scale * query.shape[-1] ** 0.5  # transformers scales by itself
        state = None if initial_state is None else initial_state[n : n + 1]
        rule = inspect.unwrap(torch_recurrent_gated_delta_rule)
        results.append(rule(query, *rest, initial_state=state, output_final_state=True))
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(states)


class WithKernels(CpuPlatform):
    def __init__(self, fused):
        super().__init__()
        self.fused_kernels = lambda dtype: fused if dtype == torch.bfloat16 else {}


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its flash attention has no window")
def test_the_cuda_kernels_callers_agree_with_the_portable_kernels(monkeypatch):
    signature = inspect.signature(varlen.varlen_attn)

    def checked(*arguments, **options):
        signature.bind(*arguments, **options)
        return plain_varlen(*arguments, **options)

    checked.__signature__, checked.__kwdefaults__ = signature, varlen.varlen_attn.__kwdefaults__
    monkeypatch.setattr(varlen, "varlen_attn", checked)
    fused = kernels.cuda_kernels(torch.bfloat16, generation=9)
    fused = {name: fused[name] for name in ("attention", "experts", "norm")}
    fused["delta rule"] = Kernel("fla", partial(kernels.fused_delta_rule, plain_fla))
    findings = list(examine_kernels(WithKernels(fused), lengths=[75]))
    assert [finding.verdict for finding in findings] == ["ok"] * 4, findings


def test_the_doctor_finds_wrong_values_wrong_gradients_and_crashes():
    def without_gradient_for_up(gate, up=None):
        return pointwise.swiglu(gate, up if up is None else up.detach() + 0 * up)

    fused = {
        "norm": Kernel("ignores epsilon", lambda x, w, eps: pointwise.rms_norm(x, w, 0)),
        "swiglu": Kernel("detached", without_gradient_for_up),
        "rotary": Kernel("crashes", lambda *_: 1 / 0),
        "experts": Missing("not installed"),
    }
    verdicts = [finding.verdict for finding in examine_kernels(WithKernels(fused), lengths=[75])]
    assert verdicts == ["FAILED", "FAILED", "FAILED", "note"]


def test_the_doctor_tries_the_links_between_processes():
    assert [finding.verdict for finding in examine_links(CPU)] == ["ok"] * 3


def test_float32_on_a_gpu_says_which_kernels_it_does_without():
    fused = kernels.cuda_kernels(torch.float32, generation=9)
    assert all("bfloat16" in fused[name].reason for name in ("attention", "delta rule", "experts"))


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_8", marks=pytest.mark.full)])
def test_recorded_decoding_draws_the_same_tokens(family, tmp_path, monkeypatch):
    """A traced graph, like a CUDA graph, keeps every value that it was not given as a tensor."""
    keys = ["rollout.max_new_tokens=70", "rollout.prompts_per_step=3", "rollout.cache_gib=0.001"]
    keys += ["validation.rows=1", "run.steps=1"]
    eager = train(tmp_path / "eager", *keys, recipe=f"{family}/tiny").metrics[1]
    replays = []

    def record(step):
        graphs = []

        def replay():
            replays.append(bool(graphs))
            if graphs:
                return graphs[0]()
            outputs = []
            graphs.append(make_fx(lambda: outputs.append(step()) or outputs[0])())
            return outputs[0]

        return replay

    monkeypatch.setattr(CPU, "can_record", lambda dtype, has_experts: True)
    monkeypatch.setattr(CPU, "record", record)
    recorded = train(tmp_path / "recorded", *keys, recipe=f"{family}/tiny").metrics[1]
    assert recorded["train/reward"] == eager["train/reward"]
    assert recorded["train/max_logprob_error"] < 2e-5
    assert sum(replays) > 60


def test_a_quirk_applies_by_platform_version_and_hardware():
    quirk = Quirk(
        name="q", platform="cuda", reason="", versions={"torch": ">=2"}, hardware=("h100",)
    )
    assert quirk.applies("cuda", "h100")
    assert not quirk.applies("ascend", "h100")
    assert not quirk.applies("cuda", "a100")
    assert not replace(quirk, versions={"torch": "<2"}).applies("cuda", "h100")
    assert not replace(quirk, versions={"absent": ">=0"}).applies("cuda", "h100")


def test_a_quirk_rules_a_kernel_out_and_the_run_says_so(tmp_path, monkeypatch, capsys):
    quirk = Quirk(
        name="bad-norm", platform="cpu", reason="It is wrong.", portable_kernels=("norm",)
    )
    families = discovery.installed_families()
    monkeypatch.setitem(families, "qwen3", replace(families["qwen3"], quirks=(quirk,)))
    monkeypatch.setattr(
        CPU, "fused_kernels", lambda dtype: {"norm": Kernel("bad", lambda *_: 1 / 0)}
    )
    monkeypatch.setattr(CPU, "_kernels", {})
    monkeypatch.setattr(CPU, "_avoided", {})
    train(tmp_path, "run.steps=1")
    output = "".join(capsys.readouterr())
    assert "Quirk bad-norm: It is wrong." in output
    assert "The norm runs on a slow, portable kernel: the quirk bad-norm" in output


@pytest.mark.parametrize(
    ("platform", "file"),
    [("cpu", "pyproject.toml"), ("cuda", "ci/stacks/cuda.txt"), ("ascend", "ci/stacks/ascend.txt")],
)
def test_the_doctor_expects_the_versions_that_are_installed(platform, file):
    text = (ROOT / file).read_text()
    for name, version in PLATFORMS[platform].stack.items():
        if name != "mindspeed":
            assert re.search(rf"\b{name}(\[\w+\])?(==| ){re.escape(version)}\b", text), name
    assert not re.search(r"(?im)^\W*mindspeed(==|\W*$)", text), "its package is a placeholder"

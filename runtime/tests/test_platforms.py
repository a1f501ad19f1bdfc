"""The doctor, quirks and stacks. What needs a device is in on_stand_in/."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from galley.family import Quirk, discovery
from galley.ops.doctor.kernels import examine_kernels
from galley.ops.doctor.links import examine_links
from galley.platform import PLATFORMS
from galley.platform.cpu import CpuPlatform
from galley.platform.kernels import cuda as kernels
from galley.platform.kernels import pointwise
from galley.platform.kernels.table import Kernel, Missing
from support.runs import train

ROOT = Path(__file__).parents[2]
CPU = PLATFORMS["cpu"]


class WithKernels(CpuPlatform):
    def __init__(self, fused):
        super().__init__()
        self.fused_kernels = lambda dtype: fused if dtype == torch.bfloat16 else {}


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
    assert {finding.verdict for finding in examine_kernels(CPU, lengths=[75])} == {"note"}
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

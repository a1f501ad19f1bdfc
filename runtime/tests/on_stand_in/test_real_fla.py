"""flash-linear-attention's own kernels, under Triton's interpreter: `stand-in --real-fla cuda`."""

import os
from importlib import metadata

import pytest
import torch

import galley
from galley.doctor.kernels import examine_kernels
from galley.verify.comparison import verify
from strict_device.kernels import calls

pytestmark = pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "1", reason="needs --real-fla")


def test_the_kernels_agree_with_the_portable_rule_in_values_and_gradients(platform, monkeypatch):
    assert metadata.version("fla-core") == platform.stack["flash-linear-attention"]
    fused = {"delta rule": platform.kernel("delta rule", torch.bfloat16)}
    monkeypatch.setattr(platform, "fused_kernels", lambda dtype: fused)
    finding = next(examine_kernels(platform, lengths=[135]))
    print(finding)
    assert finding.verdict == "ok", finding
    assert calls["chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"] == 2


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_hybrids_gradient_matches_transformers():
    verdict = verify(galley.load_recipe("qwen3_8/tiny"))
    print(verdict)
    assert verdict.kernels["delta rule"] == "flash-linear-attention"
    assert verdict.passed, verdict

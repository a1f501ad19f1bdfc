"""flash-linear-attention's own kernels, under Triton's interpreter: `stand-in --real-fla cuda`."""

import os
from importlib import metadata

import pytest
import torch

import galley
from galley.algorithms.losses import LikelihoodLoss
from galley.ops.verify.reference import (
    make_samples,
    plain_gradients,
    plain_model,
    plain_scores,
    relative_errors,
    root_mean_square,
)
from galley.platform.kernels.checks import check_kernel
from galley.run.inputs import open_source
from strict_device.kernels import calls
from support.models import start_trainer

pytestmark = pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "1", reason="needs --real-fla")


@pytest.mark.parametrize(
    ("operation", "kernel", "launches"),
    [
        ("convolution", "compute_dh0_kernel", 2),  # each of two cases takes all levels at once
        ("convolution step", "causal_conv1d_update_kernel", 2),
        ("delta rule", "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64", 2 * 3),  # three levels
        ("delta rule step", "fused_recurrent_gated_delta_rule_fwd_kernel", 2),
        ("gated norm", "layer_norm_gated_bwd_kernel", 1),
    ],
)
def test_the_kernels_agree_with_the_portable_ones(platform, device, operation, kernel, launches):
    assert metadata.version("fla-core") == platform.stack["flash-linear-attention"]
    calls.clear()
    fused = platform.kernel(operation, torch.bfloat16)
    check = check_kernel(operation, fused, device, torch.bfloat16, lengths=[75])
    print(check)
    assert check.passed, check
    assert calls[kernel] == launches


@pytest.mark.full
def test_the_hybrids_gradient_matches_that_of_transformers(tmp_path):
    """One prompt with two answers, since each head of each sequence takes the interpreter long."""
    source = open_source(galley.load_recipe("qwen3_8/tiny"), tmp_path / "model")
    samples, model = make_samples((24,), (12, 30)), plain_model(source.folder)
    loss = LikelihoodLoss([None] * len(samples), 1)
    loss(plain_scores(model, samples))["loss"].backward()
    _, trainer = start_trainer(source.folder)
    calls.clear()
    trainer.accumulate(samples, loss)
    errors = relative_errors(trainer.gradients(), plain_gradients(model), root_mean_square)
    print(f"worst tensor {max(errors.values()):.1e}")
    assert calls["chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"] == 6
    assert max(errors.values()) < 0.15, errors

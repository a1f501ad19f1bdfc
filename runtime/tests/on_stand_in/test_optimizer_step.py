"""Holds the host waits of the optimizer's step."""

import pytest

from galley.algorithms.losses import LikelihoodLoss
from galley.ops.verify.reference import make_samples
from support.collectives import count_host_waits
from support.models import save_model, start_trainer


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param({"devices": 2}, marks=pytest.mark.full),
        pytest.param({"devices": 2, "backend": "megatron"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_step_that_clips_waits_for_the_host_once(layout, tmp_path):
    workers, trainer = start_trainer(save_model(tmp_path), {"max_grad_norm": 1e-3}, **layout)
    samples = make_samples()[:2]
    trainer.accumulate(samples, LikelihoodLoss([None] * len(samples), 10))
    before = workers.call("counting", count_host_waits)
    assert trainer.step(0.01) > 1e-3
    assert workers.call("counting", count_host_waits) == [count + 1 for count in before]

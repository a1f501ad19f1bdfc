import pytest

import galley
from galley.family.tensors import count_parameters
from galley_qwen3 import FAMILY


@pytest.mark.parametrize(
    ("size", "parameters"), [("0.6B", 596_049_920), ("4B", 4_022_468_096), ("8B", 8_190_735_360)]
)
def test_published_sizes(size, parameters):
    assert count_parameters(FAMILY.tensors(FAMILY.published[f"Qwen/Qwen3-{size}"])) == parameters


def test_tiny_learns(tmp_path):
    metrics = galley.train(galley.load_recipe("qwen3/tiny", [f"run.dir={tmp_path}"])).metrics
    assert metrics[0]["val/accuracy"] <= 0.15
    assert metrics[-1]["val/accuracy"] >= 0.8

import pytest

from galley.family.tensors import count_parameters
from galley.testing import Conformance
from galley_qwen3 import FAMILY


class TestQwen3(Conformance):
    recipe = "qwen3/tiny"
    agent_recipe = "qwen3/tiny-agent"


@pytest.mark.parametrize(
    ("size", "parameters"), [("0.6B", 596_049_920), ("4B", 4_022_468_096), ("8B", 8_190_735_360)]
)
def test_published_sizes(size, parameters):
    assert count_parameters(FAMILY.tensors(FAMILY.published[f"Qwen/Qwen3-{size}"])) == parameters

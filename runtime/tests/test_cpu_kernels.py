import pytest
import torch

from galley.doctor.kernels import examine_kernels
from galley.platform.cpu import CpuPlatform
from galley.platform.cpu.kernels import KERNELS
from galley.platform.cpu.products import ONEDNN_OUTPUTS, fast_linear


def test_values_and_gradients_agree_with_the_portable_kernels():
    findings = list(examine_kernels(CpuPlatform(), lengths=(72, 513)))
    assert [finding.verdict for finding in findings] == ["ok"] * len(KERNELS), findings


@pytest.mark.parametrize("outputs", [40, ONEDNN_OUTPUTS + 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_with_few_rows_equal_float64(outputs, transposed):
    weight = torch.randn(outputs, 56)
    for count in (0, 1, 2, 4, 5, 8, 9, 27, 32, 128, 129):
        rows = torch.randn(56, count).T if transposed else torch.randn(1, count, 56)
        with torch.inference_mode():
            actual = fast_linear(rows, weight)
        expected = (rows.double() @ weight.double().T).float()
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_a_scoring_pass_rounds_as_a_training_one_does():
    rows, weight = torch.randn(27, 512), torch.randn(ONEDNN_OUTPUTS, 512)
    with torch.no_grad():
        scored = fast_linear(rows, weight)
    assert torch.equal(scored, fast_linear(rows, weight))

"""What Galley says where torch_npu is missing, and how it sets vllm-ascend's sampler right.

test_vllm.py runs vllm-ascend's real sampler, under `hatch run ascend-versions:test-full`.
"""

from types import SimpleNamespace

import pytest

from galley.errors import InputError
from galley.platform import PLATFORMS, detect_platform

ASCEND = PLATFORMS["ascend"]


def test_a_missing_torch_npu_is_named_only_where_ascend_was_asked_for(monkeypatch):
    missing = r"(?s)needs torch_npu, which is missing.*ci/stacks/install-ascend"
    monkeypatch.setenv("GALLEY_PLATFORM", "ascend")
    with pytest.raises(InputError, match=missing):
        detect_platform()
    with pytest.raises(InputError, match=missing):
        ASCEND.claim_device(0, 1)  # as a rank does on a Ray node
    monkeypatch.delenv("GALLEY_PLATFORM")
    assert detect_platform().name != "ascend"


class Sampler:
    def __init__(self, logprobs_mode="raw_logprobs"):
        self.logprobs_mode = logprobs_mode


class RejectionSampler:
    def __init__(self, sampler):
        self.logprobs_mode = sampler.logprobs_mode


def worker_with(sampler, speculative=False):
    config = SimpleNamespace(
        model_config=SimpleNamespace(logprobs_mode="processed_logprobs"),
        additional_config={},
        speculative_config=speculative,
    )
    runner = SimpleNamespace(sampler=sampler, rejection_sampler=RejectionSampler(sampler))
    return SimpleNamespace(vllm_config=config, model_runner=runner)


def test_both_samplers_of_speculative_decoding_get_the_mode():
    worker = worker_with(Sampler(), speculative=True)
    ASCEND.prepare_vllm_worker(worker)
    assert worker.model_runner.sampler.logprobs_mode == "processed_logprobs"
    assert worker.model_runner.rejection_sampler.logprobs_mode == "processed_logprobs"


def test_a_sampler_that_has_the_mode_is_kept():
    worker = worker_with(sampler := Sampler("processed_logprobs"))
    ASCEND.prepare_vllm_worker(worker)
    assert worker.model_runner.sampler is sampler

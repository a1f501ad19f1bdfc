"""Layouts and samplers on a node of accelerators, which is more than ci/device-check tries."""

from importlib.util import find_spec

import pytest

import galley
from galley.ops.verify.comparison import verify
from galley.platform import PLATFORMS
from support.runs import train

FAMILIES = ["qwen3", "qwen3_moe", "qwen3_8"]


@pytest.fixture(
    autouse=True,
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("ascend", marks=pytest.mark.npu),
    ],
)
def platform(request, monkeypatch):
    present = next(platform for platform in PLATFORMS.values() if platform.device_count())
    if present.name != request.param:
        pytest.skip(f"this host's platform is {present.name}")
    monkeypatch.setenv("GALLEY_PLATFORM", present.name)
    return present


def require(platform, devices, *modules):
    if not platform.holds(devices) or not all(map(find_spec, modules)):
        pytest.skip(f"needs {devices} devices and {modules}")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("devices", "layout"),
    [
        (1, "{}"),
        (1, "{backend: megatron}"),
        (2, "{cp: 2}"),
        (4, "{backend: megatron, tp: 2, pp: 2}"),
    ],
)
def test_gradients_match_transformers(platform, family, dtype, devices, layout):
    require(platform, devices, *["megatron"] * ("megatron" in layout))
    keys = [f"trainer={layout}", f"trainer.dtype={dtype}", f"cluster.devices_per_node={devices}"]
    verdict = verify(galley.load_recipe(f"{family}/tiny", keys))
    assert verdict.passed, verdict


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_learns_in_bfloat16(family, tmp_path):
    metrics = galley.train(galley.load_recipe(f"{family}/tiny", [f"run.dir={tmp_path}"])).metrics
    assert metrics[-1]["val/accuracy"] >= 0.8


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sampler", ["{}", "{engine: vllm}", "{engine: vllm, placement: split}"])
def test_the_sampler_follows_the_trainer(platform, family, sampler, tmp_path):
    devices = 2 if "split" in sampler else 1
    require(platform, devices, *["vllm"] * ("vllm" in sampler))
    keys = ["model.trim={layers: 4, params: 300M}", "optimizer.lr=1e-4", f"rollout={sampler}"]
    keys += ["rollout.max_new_tokens=80", f"cluster.devices_per_node={devices}"]
    steps = train(tmp_path, *keys, recipe=f"{family}/tiny").metrics[1:]
    assert [step["train/mismatch_alarm"] for step in steps] == [0, 0, 0]

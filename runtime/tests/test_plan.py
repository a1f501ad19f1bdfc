"""`galley plan`, and the choice of a default recipe."""

import json
import subprocess
import sys

import numpy as np
import pytest

import galley
from galley.algorithms.base import POLICY
from galley.algorithms.losses import LikelihoodLoss
from galley.family.discovery import family_named
from galley.packing.batch import Sample
from galley.plan.fit import Device
from galley.platform import PLATFORMS
from galley.run.at_hand import default_recipe, device_named, fit_of
from galley.run.job import open_job
from galley.run.survey import survey_data
from support.memory import TensorPeak
from support.runs import train, write_jsonl

FLAGSHIP = "grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2"
H100 = device_named("h100")


def test_the_flagships_plan_needs_no_torch():
    script = (
        "import sys, galley.cli\ntry: galley.cli.main()\nfinally: assert 'torch' not in sys.modules"
    )
    plan = json.loads(
        subprocess.check_output([sys.executable, "-c", script, "plan", FLAGSHIP, "--json"])
    )
    assert (plan["parameters"], plan["batch"]["samples"]) == (26_895_998_464, 256)
    assert plan["nodes"][1] == {"ranks": list(range(8, 16)), "stages": [1], "replicas": [2, 3]}
    # An eighth of the model in bfloat16; its masters and moments are divided by CP as well.
    step = plan["memory_gib"]["optimizer step"]
    assert step["weights"] == pytest.approx(2 * 26.896e9 / 8 / 2**30, rel=1e-3)
    assert step["optimizer"] == pytest.approx(12 * 26.896e9 / 16 / 2**30, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen3-4B", 4_022_468_096),
        ("Qwen3-8B", 8_190_735_360),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("Qwen3.5-9B", 8_953_803_264),
    ],
)
def test_parameter_counts(model, parameters):
    recipe = galley.load_recipe("qwen3/tiny", [f"model.path=Qwen/{model}"])
    assert fit_of(recipe, H100).dimensions.parameters == parameters


@pytest.mark.parametrize(
    "keys", ["trainer.tp=1 trainer.pp=1 trainer.length_multiple=null", "rollout.tp=1"]
)
def test_what_does_not_fit_gets_layouts_that_do(keys):
    device = device_named("ascend-a2")
    fit = fit_of(galley.load_recipe(FLAGSHIP, keys.split()), device)
    assert fit.problems
    assert fit.alternatives()
    for overrides in fit.alternatives():
        mended = galley.load_recipe(FLAGSHIP, [*keys.split(), *overrides.split()])
        assert not fit_of(mended, device).problems


def test_train_only_warns_of_memory_and_platform(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(PLATFORMS["cpu"], "total_memory_bytes", lambda: 2**20)
    assert train(tmp_path, "run.steps=1", "cluster.platforms=[ascend]").metrics[-1]["step"] == 1
    output = capsys.readouterr().out
    assert "Memory may run out: backward needs" in output
    assert "made for ascend, and this is cpu" in output


@pytest.mark.parametrize(
    ("family", "size", "tokens"),
    [
        ("qwen3", "3M", 1024),
        pytest.param("qwen3_moe", "20M", 1024, marks=pytest.mark.full),
        pytest.param("qwen3_8", "60M", 1024, marks=pytest.mark.full),
        pytest.param("qwen3_8", "10M", 2048, marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("portable", [False, True])
def test_the_estimate_is_within_15_percent_of_the_tensor_peak(
    family, size, tokens, portable, tmp_path, monkeypatch
):
    if portable:
        monkeypatch.setattr(PLATFORMS["cpu"], "fused_kernels", lambda *_: {})
    keys = [f"model.trim.params={size}", f"trainer.tokens_per_microbatch={tokens}"]
    keys += ["data.max_prompt_tokens=64", "algorithm.max_response_tokens=192"]
    keys += ["trainer.dtype=float32"]
    recipe = galley.load_recipe(f"{family}/tiny-sft", keys)
    random = np.random.default_rng(0)
    samples = [
        Sample(
            prompt=tuple(random.integers(256, size=64)),
            response=random.integers(256, size=192),
            loss_mask=np.ones(192, bool),
        )
        for _ in range(2 * tokens // 256)
    ]
    with open_job(recipe, tmp_path / "base") as job, TensorPeak() as memory:
        trainer = job.start_trainer(POLICY)
        trainer.accumulate(samples, LikelihoodLoss([None] * len(samples), 1000))
        trainer.step(1e-3)
    phases = fit_of(recipe, Device("any", 2**40, is_host=not portable)).phases
    estimate = max(sum(parts.values()) for parts in phases.values())
    print(f"estimate {estimate / 2**20:.0f} MiB, measured {memory.peak / 2**20:.0f} MiB")
    assert estimate == pytest.approx(memory.peak, rel=0.15)


def test_the_survey_finds_what_is_wrong_with_the_rows(tmp_path):
    rows = [{"prompt": f"q{n}", "answer": r"\frac{1}{2}"} for n in range(10)]
    rows += [rows[0], {"prompt": "x" * 99, "answer": "3"}, {"prompt": "odd", "answer": "</think>"}]
    keys = [
        f"data.train={write_jsonl(tmp_path / 'train.jsonl', rows)}",
        "reward.function=math_answer",
    ]
    keys += [
        f"data.validation={write_jsonl(tmp_path / 'val.jsonl', rows[2:4])}",
        "data.max_prompt_tokens=50",
    ]
    found = survey_data(galley.load_recipe("qwen3/tiny", keys))
    assert found["prompt tokens"]["most"] - found["prompt tokens"]["least"] == 97
    assert found["validation rows also in training"]["count"] == 2
    for problem, line in (
        ("repeats", 11),
        ("too long", 12),
        ("reference answers without full marks", 13),
    ):
        assert found[problem]["count"] == 1
        assert found[problem]["first"].endswith(str(line))


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("NVIDIA H100, 81559\n" * 8, "grpo-qwen3.5-9b-1n8d-megatron-tp4"),
        ("NVIDIA A10, 23028\n" * 8, "tiny"),
        ("NVIDIA H100, 81559\n" * 4, "tiny"),
        ("No devices were found\n", "tiny"),
    ],
)
def test_the_default_is_the_first_that_the_host_holds(listing, expected, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("GALLEY_PLATFORM")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    name, reason = default_recipe(family_named("qwen3_8"))
    assert name == expected
    assert f"{FLAGSHIP} needs 2 x 8 devices" in reason


def test_colocated_vllm_cannot_have_the_whole_device():
    (problem,) = fit_of(
        galley.load_recipe(FLAGSHIP, ["rollout.memory_fraction=0.99"]), H100
    ).problems
    assert "above the 0.9" in problem

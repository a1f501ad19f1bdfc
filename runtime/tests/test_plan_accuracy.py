"""Compares the plan with what CPU ranks hold and exchange. With `-s`, it prints the docs' table.

A case is `model size tokens keys...`. Whoever changes a formula because of a held-out case must
move that case to FITTED, and put a new one in its place before measuring it.
"""

from functools import partial

import numpy as np
import pytest

import galley
from galley.algorithms.losses import LikelihoodLoss
from galley.packing.batch import Sample
from galley.plan import memory
from galley.plan.fit import Device
from galley.run.available_hardware import fit_of
from galley.run.resources import POLICY
from galley.sampler.builtin.sampler import BuiltinSampler
from support.memory import read_meter, start_meter, stop_meter, use_rounds_of
from support.sessions import open_job

PROMPT, RESPONSE = 64, 192
MICROBATCHES = 2
"""Each pipeline stage of each data-parallel rank gets this many."""
ROUND_BYTES = 2**23
SHORT_KEYS = {"ranks": "cluster.devices_per_node", "lora": "lora.rank"}

FITTED = [
    "Qwen3-0.6B 3M 1024 dtype=float32",
    "Qwen3-30B-A3B 20M 1024 dtype=float32",
    "Qwen3.8-27B 60M 1024 dtype=float32",
    "Qwen3.8-27B 10M 2048 dtype=float32",
    "Qwen3-0.6B 3M 1024",
    "Qwen3-30B-A3B 20M 1024",
    "Qwen3.8-27B 10M 1024",
    "Qwen3-0.6B 10M 1024 lora=8",
    "Qwen3.8-27B 10M 1024 lora=8 recompute=true",
    "Qwen3-8B 30M 512 ranks=2 recompute=true",
    "Qwen3-30B-A3B 20M 1024 ranks=2 cp=2 lora=8",
    "Qwen3-8B 20M 1024 ranks=2 backend=megatron tp=2",
    "Qwen3-30B-A3B 20M 512 ranks=2 backend=megatron ep=2",
    "Qwen3.8-27B 20M 512 ranks=2 backend=megatron pp=2 recompute=true",
    "Qwen3-0.6B 40M 512 ranks=2 recompute=true",
    "Qwen3-30B-A3B 20M 1024 ranks=2 backend=megatron tp=2 lora=8",
    "Qwen3-4B 25M 768 ranks=4",
    "Qwen3-4B 25M 1024 ranks=2 lora=16 recompute=true",
    "Qwen3-8B 30M 512 ranks=2 recompute=true keep_unsharded=false",
]
HELD_OUT = [
    "Qwen3-4B 40M 768 recompute=true",
    "Qwen3-4B 30M 1024 ranks=3",
    "Qwen3-8B 25M 768 ranks=2 lora=16",
    "Qwen3-4B 15M 512 ranks=4 backend=megatron tp=2 pp=2",
    "Qwen3-30B-A3B 30M 1024 ranks=4 backend=megatron tp=2 ep=2 etp=2 recompute=true",
    "Qwen3-30B-A3B 30M 512 ranks=2 backend=megatron ep=2 offload_optimizer=true dtype=float32",
    "Qwen3.5-9B 15M 1024 ranks=4 backend=megatron tp=2 cp=2 lora=16",
    "Qwen3.5-35B-A3B 15M 512",
    "Qwen3.5-35B-A3B 25M 512 ranks=2 lora=16 recompute=true",
    "Qwen3.5-35B-A3B 25M 512 ranks=4 backend=megatron pp=2 ep=2",
]


def recipe_of(case):
    model, size, tokens, *short = case.split()
    pairs = (key.split("=") for key in ["dtype=bfloat16", *short])
    keys = [f"{SHORT_KEYS.get(key, f'trainer.{key}')}={value}" for key, value in pairs]
    keys += [f"model.path=Qwen/{model}", f"model.trim.params={size}"]
    keys += [f"trainer.tokens_per_microbatch={tokens}", "optimizer.lr=1e-3"]
    keys += [f"data.max_prompt_tokens={PROMPT}", f"algorithm.max_response_tokens={RESPONSE}"]
    recipe = galley.load_recipe("qwen3/tiny-sft", keys)
    microbatches = MICROBATCHES * recipe.cluster.devices // (recipe.trainer.tp * recipe.trainer.cp)
    rows = microbatches * int(tokens) // (PROMPT + RESPONSE)
    return recipe.with_keys("algorithm", rows_per_step=rows)


def measured_update(recipe, folder):
    """Returns each rank's reading for one update, on samples of the greatest length."""
    random = np.random.default_rng(0)
    samples = [
        Sample(
            prompt=tuple(random.integers(256, size=PROMPT)),
            response=random.integers(256, size=RESPONSE),
            loss_mask=np.ones(RESPONSE, bool),
        )
        for _ in range(recipe.rows_per_step)
    ]
    with open_job(recipe, folder) as job:
        job.workers.call("measuring", start_meter)
        try:
            trainer = job.start_trainer(POLICY)
            job.workers.call("measuring", read_meter)
            trainer.accumulate(samples, LikelihoodLoss([None] * len(samples), 1000))
            trainer.step(1e-3)
            return job.workers.call("measuring", read_meter)
        finally:
            job.workers.call("measuring", stop_meter)


def planned(recipe):
    return fit_of(recipe, Device("a CPU", 2**40, is_host=True))


@pytest.mark.parametrize(
    "case",
    [FITTED[0], *(pytest.param(case, marks=pytest.mark.full) for case in FITTED[1:] + HELD_OUT)],
    ids=lambda case: ("fitted " if case in FITTED else "held_out ") + case,
)
def test_the_estimate_is_within_15_percent_of_the_tensor_peak(case, tmp_path):
    recipe = recipe_of(case)
    measured = max(reading["peak"] for reading in measured_update(recipe, tmp_path / "base"))
    phases = planned(recipe).phases
    phases["backward"].pop("offloaded", None)  # the meter counts it as a device would
    estimate = max(sum(phases[phase].values()) for phase in ("backward", "optimizer step"))
    print(
        f"\n| {case} | {estimate / 2**20:.0f} | {measured / 2**20:.0f} "
        f"| {estimate / measured - 1:+.0%} |"
    )
    assert estimate == pytest.approx(measured, rel=0.15)


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        "Qwen3-0.6B 3M 256 ranks=2 offload_optimizer=true",
        "Qwen3-0.6B 3M 256 ranks=2 lora=8",
        "Qwen3-30B-A3B 3M 256 ranks=2 backend=megatron ep=2 offload_optimizer=true",
    ],
)
def test_the_ranks_exchange_and_offload_what_is_planned(case, tmp_path):
    recipe = recipe_of(case)
    readings, fit = measured_update(recipe, tmp_path / "base"), planned(recipe)
    for part, operator in (("gradient reduction", "scatter"), ("parameter gathering", "gather")):
        moved = sum(
            size
            for reading in readings
            for name, size in reading["collectives"].items()
            if operator in name
        )
        assert fit.traffic[part] == pytest.approx(moved, rel=0.02)
    offloaded = sum(reading["host"] for reading in readings)
    assert fit.host_memory.get("offloaded", 0) == pytest.approx(offloaded, rel=0.02)


@pytest.mark.full
@pytest.mark.parametrize("keys", ["", "trainer.backend=megatron trainer.ep=2"])
def test_a_sync_needs_no_more_than_its_planned_buffers(keys, tmp_path, monkeypatch):
    """The rounds shrink with the model, so that a sync takes many of them."""
    monkeypatch.setattr(memory, "SYNC_BUCKET_BYTES", ROUND_BYTES)
    keys = ["model.trim.params=20M", "cluster.devices_per_node=2", *keys.split()]
    recipe = galley.load_recipe("qwen3_moe/tiny", keys)
    with open_job(recipe, tmp_path / "base") as job:
        job.workers.call("shrinking the rounds", partial(use_rounds_of, ROUND_BYTES))
        job.workers.call("measuring", start_meter)
        sampler = BuiltinSampler(job.workers, job.start_trainer(POLICY), recipe.rollout.cache_gib)
        sampler.wake_weights()
        before = job.workers.call("measuring", read_meter)
        sampler.load_weights(0)
        after = job.workers.call("measuring", read_meter)
        sampler.close()
    measured = max(end["peak"] - start["now"] for start, end in zip(before, after, strict=True))
    estimate = planned(recipe).phases["weight sync"]["buffers"]
    print(f"estimate {estimate / 2**20:.1f} MiB, measured {measured / 2**20:.1f} MiB")
    assert estimate / 2 < measured <= estimate

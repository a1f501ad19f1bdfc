"""The vLLM sampler, on vLLM's own engine. `hatch run vllm:test-full` runs these."""

import os
import re
import signal
from dataclasses import replace

import pytest

from galley.algorithms.base import POLICY
from galley.cluster.group import WorkerGroup
from galley.errors import InputError, RunError
from galley.family import Quirk
from galley.rollout.sampler import Request, Sampling
from galley.rollout.vllm import sampler as vllm_sampler
from galley.rollout.vllm.sampler import VllmSampler
from galley.run.job import open_job
from galley.trainer.driver import Trainer
from support import faults
from support.runs import cli, small_recipe, train

pytestmark = pytest.mark.vllm
full = pytest.mark.full

# Prompts of several cache blocks, so that a stale prefix cache would show.
HOT = [
    "rollout.engine=vllm",
    "rollout.temperature=0.7",
    "optimizer.lr=0.01",
    f"data.system_prompt={'Count well. ' * 24}",
]
TP2_PP2 = "trainer.backend=megatron trainer.tp=2 trainer.pp=2"
SPLIT = "rollout.placement=split"


@pytest.fixture(autouse=True)
def many_buckets(monkeypatch):
    monkeypatch.setattr(vllm_sampler, "SYNC_BUCKET_BYTES", 2**17)


@pytest.mark.parametrize(
    ("family", "devices", "keys"),
    [
        ("qwen3_8", 4, f"{TP2_PP2} rollout.tp=2"),
        pytest.param("qwen3", 6, f"{TP2_PP2} {SPLIT} rollout.devices=2", marks=full),
        pytest.param(
            "qwen3_moe",
            6,
            f"{TP2_PP2} trainer.ep=2 {SPLIT} rollout.devices=2 rollout.tp=2 cluster.launcher=ray",
            marks=full,
        ),
        pytest.param("qwen3_moe", 2, "rollout.tp=2", marks=full),
        pytest.param("smollm2", 1, "", marks=full),
        pytest.param(
            "qwen3",
            3,
            f"trainer.backend=megatron trainer.tp=2 {SPLIT} rollout.top_k=40 rollout.top_p=0.9",
            marks=full,
        ),
    ],
    ids=lambda value: re.sub(r"\w+\.(?=[a-z])", "", str(value)),
)
def test_every_token_has_the_trainers_log_probability(family, devices, keys, tmp_path):
    keys = [*HOT, *keys.split(), f"cluster.devices_per_node={devices}"]
    steps = train(tmp_path, *keys, recipe=f"{family}/tiny").metrics[1:]
    print("largest gaps:", [step["train/max_logprob_error"] for step in steps])
    assert [step["train/grad_norm"] > 0 for step in steps] == [True] * 3
    assert max(step["train/max_logprob_error"] for step in steps) < 2e-4


@full
def test_the_alarm_fires_without_the_sync(tmp_path, monkeypatch):
    sync = VllmSampler.load_weights
    monkeypatch.setattr(VllmSampler, "load_weights", lambda sampler, version: sync(sampler, 0))
    steps = train(tmp_path, *HOT, SPLIT, "cluster.devices_per_node=2").metrics[1:]
    assert [step["train/mismatch_alarm"] for step in steps] == [0, 1, 1]


@full
def test_colocated_phases_come_in_the_order_that_saves_memory(tmp_path, monkeypatch):
    calls = []

    def record(owner, name):
        original = getattr(owner, name)

        def recorded(self, *arguments):
            calls.append(" ".join([name, *(a for a in arguments if isinstance(a, str))]))
            return original(self, *arguments)

        monkeypatch.setattr(owner, name, recorded)

    record(Trainer, "offload")
    for name in ("wake_weights", "load_weights", "wake_cache", "generate", "sleep"):
        record(VllmSampler, name)
    train(tmp_path, *HOT, "run.steps=1")
    assert calls[-7:] == [
        "offload gradients optimizer",
        "wake_weights",
        "load_weights",
        "offload weights",
        "wake_cache",
        "generate",
        "sleep",
    ]


@full
def test_seeds_stops_settings_and_a_tensor_that_does_not_arrive(tmp_path):
    keys = [SPLIT, "rollout.memory_fraction=0.3", "rollout.vllm_arguments={max_num_seqs: 7}"]
    recipe = small_recipe(tmp_path, *HOT, *keys, "cluster.devices_per_node=2")
    with open_job(recipe, tmp_path / "base") as job:
        sampler = VllmSampler(job.workers, job.start_trainer(POLICY), recipe)
        replicas = WorkerGroup(job.workers.fleet, "replica")
        assert replicas.call("asking", faults.vllm_settings) == [(0.3, 7)]
        sampler.load_weights(4)

        def drawn(sampling):
            found = sampler.generate([Request((5, 6, 7), 6, seed) for seed in (1, 2)], sampling)
            return sorted(found, key=lambda trajectory: (trajectory.request, trajectory.index))

        endless = Sampling(8, frozenset())
        answers = [tuple(trajectory.response) for trajectory in drawn(endless)]
        assert len(set(answers)) == 12
        assert [tuple(trajectory.response) for trajectory in drawn(endless)] == answers
        stops = frozenset({int(answers[0][2]), int(answers[1][-1]), int(answers[2][0])})
        for whole, cut in zip(answers, drawn(replace(endless, stop_ids=stops)), strict=True):
            end = next((n + 1 for n, token in enumerate(whole) if token in stops), None)
            assert tuple(cut.response) == whole[:end]
            assert (cut.stop_reason, cut.policy_version) == ("stop" if end else "length", 4)

        job.workers.call("planting", faults.withhold_a_tensor)
        with pytest.raises(RunError, match=r"left out 1: model.layers.1.self_attn.k_proj.weight"):
            sampler.load_weights(5)


@full
def test_quirks_reach_the_engine(tmp_path):
    quirk = Quirk(
        name="all",
        platform="cpu",
        reason="A test.",
        vllm_arguments={"max_num_seqs": 9},
        vllm_environment={"QUIRK": "set"},
        after_vllm_wakes="support.faults:spoil_the_norm",
    )
    recipe = small_recipe(tmp_path, *HOT)
    with open_job(recipe, tmp_path / "base") as job:
        sampler = VllmSampler(job.workers, job.start_trainer(POLICY), recipe, [quirk])
        replicas = WorkerGroup(job.workers.fleet, "replica")
        sampler.wake_weights()
        assert replicas.call("asking", faults.vllm_norm) == [[7]]
        assert replicas.call("asking", faults.vllm_settings) == [(0.6, 9)]
        assert replicas.call("asking", faults.variables)[0]["QUIRK"] == "set"


@full
def test_a_killed_vllm_worker_ends_the_run_while_the_trainer_works(tmp_path):
    recipe = small_recipe(tmp_path, *HOT, "rollout.tp=2", "cluster.devices_per_node=2")
    with open_job(recipe, tmp_path / "base") as job:
        VllmSampler(job.workers, job.start_trainer(POLICY), recipe)
        (workers,) = WorkerGroup(job.workers.fleet, "replica").call("?", faults.vllm_processes)
        os.kill(workers[0], signal.SIGKILL)
        job.workers.fleet.timeout_seconds = 60
        with pytest.raises(RunError, match="vLLM replica 0 died during the update"):
            job.workers.call("the update", faults.stall_on_rank_1)


@full
def test_an_unknown_engine_argument_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no 'max_num_seq'\. Did you mean 'max_num_seqs'"):
        train(tmp_path, *HOT, "rollout.vllm_arguments={max_num_seq: 7}")


@full
@pytest.mark.timeout(1200)
def test_the_sixteen_rank_rehearsal_on_ray():
    layout = "trainer.backend=megatron trainer.tp=4 trainer.pp=2 trainer.cp=2 cluster.nodes=2"
    layout += " cluster.devices_per_node=8 cluster.launcher=ray rollout.engine=vllm rollout.tp=4"
    result = cli("train", "qwen3_8/tiny", "model.trim=null", "--rehearse", *layout.split())
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    real = result.stdout.partition("Real:")[2].partition("Substituted:")[0]
    assert "Ray" in real
    assert "vLLM (4 x TP4, colocated)" in real

"""`galley plan`, and the choice of a default recipe."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import galley
from galley.algorithms.losses import LikelihoodLoss
from galley.cli import app
from galley.errors import InputError
from galley.family.discovery import family_named
from galley.hardware import usual_hardware
from galley.packing.batch import Sample
from galley.plan.fit import Device
from galley.plan.host_memory import disk_space
from galley.plan.summary import as_text, summarise
from galley.platform import PLATFORMS
from galley.run.available_hardware import default_recipe, device_named, fit_of
from galley.run.resources import POLICY
from galley.run.survey import survey_data
from galley.sampler.base import SamplingParams
from galley.sampler.builtin import engine
from galley.sampler.builtin.sampler import BuiltinSampler
from support.engines import kept_bytes
from support.runs import small_recipe, train, write_jsonl
from support.sessions import open_job

FLAGSHIP = "grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2"
MOE = "grpo-qwen3-30b-a3b-2n8d-megatron-tp2ep8"
H100 = device_named("h100")


def fit_on_h100(name, *keys):
    return fit_of(galley.load_recipe(name, keys), H100)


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
    ("options", "device", "gib"),
    [
        ("--device B200", "b200", 178),
        ("--hardware ascend-a3", "ascend-a3", 61),
        ("--device rtx4090", "rtx4090", 23.5),
        ("--memory-gib 30", "a device", 30),
    ],
)
def test_the_device_is_named_or_sized(options, device, gib):
    result = CliRunner().invoke(app, ["plan", "qwen3/tiny", "--json", *options.split()])
    plan = json.loads(result.stdout)
    assert (plan["device"], plan["device_gib"]) == (device, gib)


def test_an_unknown_device_gets_the_known_ones():
    with pytest.raises(InputError, match=r"no device 'h101'.*h100, .*b200, .*ascend-a2-32gb"):
        device_named("h101")


def test_train_only_warns_of_memory_and_platform(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(PLATFORMS["cpu"], "total_memory_bytes", lambda: 2**20)
    assert train(tmp_path, "run.steps=1", "cluster.platforms=[ascend]").metrics[-1]["step"] == 1
    output = capsys.readouterr().out
    assert "Memory may run out: backward needs" in output
    assert "made for ascend, and this is cpu" in output


@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_the_flagships_host_memory_disk_and_traffic(platform):
    """Per parameter: 2 bytes of weights, 2 of the reference, 12 of masters and moments."""
    device = device_named(usual_hardware([platform], 8))
    plan = summarise(fit_of(galley.load_recipe(FLAGSHIP), device))
    model = plan["parameters"] / 2**30
    sleeps_on_host = PLATFORMS[platform].vllm_sleep_level == 1
    # A node has one of the two stages twice over, for CP2, and two of the four replicas.
    assert plan["host_gib"]["offloaded"] == pytest.approx((2 + 2 + 12 / 2) * model, rel=1e-3)
    assert plan["host_gib"]["checkpoint copy"] == pytest.approx(12 / 2 * model)
    asleep = plan["host_gib"].get("sleeping sampler", 0)
    assert asleep == pytest.approx(2 * 2 * model * sleeps_on_host)
    assert plan["disk_gib"] == pytest.approx(
        {"checkpoints": 3 * 12 * model, "export": 2 * model, "starting model": 2 * model}
    )
    offloading = 2 * (2 * 2 + 12) + 2 * 2 + 2 * 4 * 2 * sleeps_on_host
    assert plan["moved_gib"] == pytest.approx(
        {
            "weight sync": 4 * 2 * model,
            "offloading": offloading * model,
            "gradient reduction": 4 * model,
            "parameter gathering": 2 * model,
        },
        rel=1e-3,
    )


@pytest.mark.full
def test_the_disk_space_is_that_of_a_real_run(tmp_path):
    keys = ["run.steps=2", "checkpoint.every=1", "checkpoint.keep=1"]
    train(tmp_path, *keys)
    recipe = small_recipe(tmp_path, *keys)
    planned = disk_space(recipe, fit_of(recipe, Device("any", 2**40, is_host=True)).workload)
    kept, exported = (
        sum(file.stat().st_size for file in (tmp_path / name).rglob("*.safetensors"))
        for name in ("checkpoints", "model")
    )
    assert planned["checkpoints"] == pytest.approx(2 * kept, rel=0.02)  # with the next one
    assert planned["export"] == pytest.approx(exported, rel=0.02)


def test_a_replica_that_spans_nodes_is_on_each_and_gets_merged_weights():
    keys = ["rollout.tp=16", "lora.rank=8", "optimizer.lr=1e-5"]
    fit = fit_on_h100(MOE, *keys)
    assert [node["replicas"] for node in summarise(fit)["nodes"]] == [[0], [0]]
    assert fit.why_lora_is_merged == "a replica spans nodes"
    # Each of the 16 devices has a whole router, and one of the four heads of keys and values.
    routers, keys = 48 * 128 * 2048, 48 * 2 * 4 * 128 * 2048
    assert 16 * fit.sampler.weights == 2 * (30_532_122_624 + 15 * routers + 3 * keys)


def test_a_save_and_an_export_release_the_gradients_as_planned(tmp_path):
    recipe = galley.load_recipe("qwen3/tiny-sft")
    sample = Sample(prompt=(5, 6), response=np.array([7, 8]), loss_mask=np.ones(2, bool))
    with open_job(recipe, tmp_path / "base") as job:
        trainer = job.start_trainer(POLICY)
        (backend,) = job.workers.call("asking", lambda worker: worker.objects[POLICY])
        for write in (
            lambda: trainer.save(tmp_path / "saved", background=False),
            lambda: trainer.export(tmp_path, None),
        ):
            trainer.accumulate([sample], LikelihoodLoss([None], 2))
            gradients = backend.tensors("gradients")
            write()
            assert {tensor.untyped_storage().nbytes() for tensor in gradients} == {0}


def test_train_warns_of_a_narrow_fit(tmp_path, monkeypatch, capsys):
    phases = fit_of(small_recipe(tmp_path), Device("any", 2**40, is_host=True)).phases
    needed = max(sum(parts.values()) for parts in phases.values())
    monkeypatch.setattr(PLATFORMS["cpu"], "total_memory_bytes", lambda: needed / 0.89)
    train(tmp_path, "run.steps=0")
    assert "Memory is tight" in capsys.readouterr().out


def test_a_split_sync_adds_to_all_that_the_trainer_holds():
    phases = fit_on_h100(MOE, "rollout.placement=split").phases
    assert phases["weight sync"].items() > phases["optimizer step"].items()
    offloading = fit_on_h100(MOE, "rollout.placement=split", "trainer.offload_optimizer=true")
    assert "optimizer" not in offloading.phases["weight sync"]
    assert "optimizer" in offloading.phases["checkpoint"]
    full = fit_on_h100(MOE, "rollout.placement=split", "rollout.memory_fraction=0.999")
    assert any(problem.startswith("vLLM's end of the sync") for problem in full.problems)


def test_a_narrow_fit_gets_a_warning():
    recipe = galley.load_recipe("grpo-qwen3.8-27b-2n8d-fsdp")
    needed = sum(fit_of(recipe, H100).phases["backward"].values())
    narrow = summarise(fit_of(recipe, Device("just enough", needed / 0.88)))
    assert narrow["fits"]
    assert [warning.split()[0] for warning in narrow["warnings"]] == ["backward"]
    assert "Warning: backward needs about" in as_text(narrow)
    assert not fit_of(recipe, H100).warnings


@pytest.mark.parametrize(
    ("keys", "sequences"),
    [
        ("", 64),  # 256 samples on four replicas
        ("rollout.prompts_per_step=5 data.validation=null", 16),  # groups are not divided
        ("validation.rows=1000", 250),
        ("rollout.prompts_per_step=4096", 1024),
        ("rollout.vllm_arguments={max_num_batched_tokens:48}", 48),
        ("rollout.vllm_arguments={max_num_seqs:300}", 300),
        ("rollout.vllm_arguments={kv_cache_memory_bytes:400000000}", 10),
        ("rollout.tp=1 rollout.prompts_per_step=4096", 16),  # 2.4 GiB, in states of 147 MiB
    ],
)
def test_vllm_runs_a_replicas_samples_as_far_as_their_states_fit(keys, sequences):
    fit = fit_on_h100(FLAGSHIP, *(key.replace(":", ": ") for key in keys.split()))
    assert summarise(fit)["max_num_seqs"] == sequences
    assert not any("max_num_seqs" in warning for warning in fit.warnings)


def test_a_max_num_seqs_above_the_states_is_kept_with_a_warning():
    fit = fit_on_h100(FLAGSHIP, "rollout.tp=1", "rollout.vllm_arguments={max_num_seqs: 1024}")
    assert fit.sampler.max_num_seqs == 1024
    assert any("may refuse to start" in warning for warning in fit.warnings)


def test_the_built_in_sampler_stays_on_a_device_only_where_there_is_room():
    fit = fit_on_h100("grpo-qwen3-0.6b-1n1d-fsdp", "rollout.engine=builtin")
    cache = fit.phases["sampling"]["sampler cache"]
    assert fit.resident_sampler == {"sampler cache": cache}
    assert fit.phases["backward"]["sampler cache"] == cache
    assert not fit.changed(fit.recipe.with_keys("rollout", keep_resident=False)).resident_sampler
    peak = max(sum(parts.values()) for parts in fit.phases.values())
    small = replace(fit, device=replace(fit.device, memory_bytes=1.2 * peak))
    assert not small.resident_sampler
    assert "sampler cache" not in small.phases["backward"]
    assert not small.problems


def test_one_samples_state_must_fit_either_sampler():
    sampler = fit_on_h100(FLAGSHIP).sampler
    assert 4 * sampler.state == 48 * (48 * 128 * 128 * 4 + 10240 * 3 * 2)
    share = (sampler.weights + sampler.least_cache - sampler.state / 2) / H100.memory_bytes
    (problem,) = fit_on_h100(FLAGSHIP, f"rollout.memory_fraction={share}").problems
    assert problem.startswith("sampling needs")
    keys = ["model.path=Qwen/Qwen3.5-9B", "model.trim=null", "rollout.cache_gib=0.05"]
    assert fit_on_h100("qwen3_8/tiny", *keys).problems[-1].startswith("one sample's cache")


@pytest.mark.full
def test_the_built_in_samplers_cache_is_as_planned(tmp_path, monkeypatch):
    caches, make = [], engine.Cache
    monkeypatch.setattr(engine, "Cache", lambda *a, **k: caches.append(make(*a, **k)) or caches[-1])
    recipe = small_recipe(tmp_path, "validation.rows=1", recipe="qwen3_8/tiny")
    prompts = [(token,) * recipe.data.max_prompt_tokens for token in range(4)]
    with open_job(recipe, tmp_path / "base") as job:
        sampler = BuiltinSampler(job.workers, job.start_trainer(POLICY), recipe.rollout.cache_gib)
        sampler.load_weights(0)
        sampler.generate(prompts, SamplingParams(recipe.rollout.max_new_tokens, frozenset()), 4)
        sampler.close()
        (kept,) = job.workers.call("asking", lambda worker: kept_bytes(worker.objects["sampler"]))
    planned = fit_of(recipe, Device("any", 2**40, is_host=True)).phases["sampling"]
    # The plan leaves out the hidden states, and allows for states where prompts part.
    held = caches[-1].bytes_at(caches[-1].shape) + kept
    assert held <= planned["sampler cache"] < 1.1 * held


@pytest.mark.slow
def test_the_built_in_samplers_cache_is_as_planned_for_an_agent(tmp_path, monkeypatch):
    (tmp_path / "chat.py").write_text(
        "class Chatty:\n"
        "    def reset(self, **row): pass\n"
        "    def get_user_message(self, reply): return 'Go on. ' * 4\n"
    )
    keys = [f"agent={{environment: '{tmp_path}/chat.py:Chatty', max_tokens: 160, max_turns: 5}}"]
    keys += ["data.max_prompt_tokens=50"]
    recipe, held = small_recipe(tmp_path / "run", *keys, recipe="qwen3_8/tiny"), []
    retire = engine.BuiltinEngine._retire

    def measured_retire(self, slots):
        held.append((cache := self._decoder.cache).bytes_at(cache.shape) + kept_bytes(self))
        retire(self, slots)

    monkeypatch.setattr(engine.BuiltinEngine, "_retire", measured_retire)
    with galley.Session(recipe) as session:
        assert {episode.limit for episode in session.sample().episodes} == {"max_tokens"}
    planned = fit_of(recipe, Device("any", 2**40, is_host=True)).phases["sampling"]
    assert max(held) <= planned["sampler cache"] < 2 * max(held)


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


@pytest.mark.parametrize(
    ("key", "device"),
    [
        ("cluster={launcher: ray, nodes: 2, devices_per_node: 8}", "h100"),
        ("rollout.engine=vllm", "h100"),
        ("cluster.devices_per_node=2", "this host's CPU"),
    ],
)
def test_a_cluster_recipe_is_planned_for_accelerators_on_a_host_without_them(key, device):
    result = CliRunner().invoke(app, ["plan", "qwen3/tiny", "--json", key])
    assert json.loads(result.stdout)["device"] == device


def test_colocated_vllm_cannot_have_the_whole_device():
    (problem,) = fit_of(
        galley.load_recipe(FLAGSHIP, ["rollout.memory_fraction=0.99"]), H100
    ).problems
    assert "above the 0.9" in problem

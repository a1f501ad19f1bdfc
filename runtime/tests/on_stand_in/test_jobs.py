"""Whole jobs in bfloat16, on each vendor's code path, against the CPU in float32."""

import os

import pytest
import torch

import galley
from galley.ops.verify.cases import cases
from galley.ops.verify.comparison import BFLOAT16_ALLOWANCE, verify
from galley.ops.verify.reference import largest, plain_gradients, plain_model, plain_scores
from galley.ops.verify.rehearsal import rehearse
from galley.run.inputs import open_source
from galley.trainer.shard import Shard
from support.forests import in_padded_rows, random_forest, random_loss
from support.models import padded_log_probs, start_trainer
from support.runs import exported, train, without_timing

VENDOR = os.environ["GALLEY_STAND_IN"]
FAMILIES = ("qwen3", "qwen3_moe", "qwen3_8")
# On the norm of the difference over the norm of the float32 gradient. bfloat16 has steps of 0.8%.
WHOLE_TOLERANCE, TENSOR_TOLERANCE = 0.03, 0.15
LAYOUTS = {
    "one rank": "",
    "fsdp2": "cluster.devices_per_node=2",
    "megatron": "cluster.devices_per_node=2 trainer.backend=megatron trainer.tp=2",
}
IN_CI = {"cuda": ("qwen3_8", "fsdp2"), "ascend": ("qwen3_moe", "megatron")}
JOBS = [
    pytest.param(
        family, layout, marks=[] if (family, layout) == IN_CI[VENDOR] else pytest.mark.full
    )
    for family in FAMILIES
    for layout in LAYOUTS
]
OFFLOADING = ["algorithm.kl_coef=0.01", "trainer.offload_optimizer=true", "trainer.recompute=true"]


def keys_of(family, layout):
    experts = ["trainer.ep=2"] * ((family, layout) == ("qwen3_moe", "megatron"))
    return [*LAYOUTS[layout].split(), *experts]


@pytest.mark.parametrize(("family", "layout"), JOBS)
def test_the_gradient_matches_that_of_transformers_on_the_cpu(family, layout, tmp_path):
    # Rounding decides between experts that nearly tie, and a few such tokens can change a router's
    # gradient by a sixth. So both sides get the same routes. In the next test, routers choose.
    replay = ["trainer.routing_replay=true"] * ("moe" in family)
    recipe = galley.load_recipe(f"{family}/tiny", [*keys_of(family, layout), *replay])
    source = open_source(recipe, tmp_path / "model")
    (case,), model = cases(recipe, source), plain_model(source.folder)
    case.loss(plain_scores(model, case.samples))["loss"].backward()
    expected = plain_gradients(model)

    settings = recipe.trainer.model_dump(exclude_defaults=True)
    _, trainer = start_trainer(source.folder, devices=recipe.cluster.devices, **settings)
    assert (trainer.dtype, trainer._ranks.workers.platform.name) == (torch.bfloat16, VENDOR)
    trainer.accumulate(case.samples, case.loss)
    assert_close_in_bfloat16(trainer.gradients(), expected)


@pytest.mark.parametrize(("family", "layout"), JOBS)
def test_a_forest_equals_separate_padded_rows(family, layout, tmp_path, monkeypatch):
    monkeypatch.setattr("galley.packing.tree.MIN_SAVED_TOKENS", 1)
    recipe = galley.load_recipe(
        f"{family}/tiny", [*keys_of(family, layout), "trainer.recompute=true"]
    )
    folder, coefficient = open_source(recipe, tmp_path / "model").folder, 0.01 * ("moe" in family)
    samples = random_forest(list(LAYOUTS).index(layout))
    log_probs, gradients = in_padded_rows(folder, samples, coefficient)
    settings = recipe.trainer.model_dump(exclude_defaults=True)
    _, trainer = start_trainer(
        folder, router_aux_loss_coef=coefficient, devices=recipe.cluster.devices, **settings
    )
    outputs = torch.cat(trainer.accumulate(samples, random_loss(samples)).outputs)
    rounded = torch.cat(padded_log_probs(plain_model(folder, torch.bfloat16), samples))
    assert largest(outputs - log_probs) < BFLOAT16_ALLOWANCE * largest(rounded - log_probs)
    assert_close_in_bfloat16(trainer.gradients(), gradients)


def assert_close_in_bfloat16(actual, expected):
    errors = torch.stack([(actual[name] - exact).norm() for name, exact in expected.items()])
    sizes = torch.stack([exact.norm() for exact in expected.values()])
    whole, worst = errors.norm() / sizes.norm(), (errors / sizes).max()
    print(f"whole {whole:.1e}, worst tensor {worst:.1e}")
    assert whole < WHOLE_TOLERANCE
    assert worst < TENSOR_TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_verify_passes(family, layout):
    verdict = verify(galley.load_recipe(f"{family}/tiny", keys_of(family, layout)))
    assert f" on {VENDOR}, bfloat16" in verdict.setting
    assert verdict.passed, verdict


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "factor"), [("qwen3", 1.1), ("qwen3_moe", 1.1), ("qwen3_8", 0.75)]
)
def test_verify_finds_a_gradient_of_the_wrong_size_in_bfloat16(family, factor, monkeypatch):
    loss = Shard.loss
    monkeypatch.setattr(Shard, "loss", lambda *arguments: factor * loss(*arguments))
    checks = verify(galley.load_recipe(f"{family}/tiny")).checks
    assert {c.name for c in checks if not c.passed} >= {"whole gradient", "gradient norm"}, checks


@pytest.mark.parametrize(("family", "layout"), JOBS)
def test_a_job_trains_offloads_saves_resumes_and_exports(family, layout, tmp_path, capsys):
    keys, recipe = [*keys_of(family, layout), *OFFLOADING], f"{family}/tiny"
    unbroken = train(tmp_path, *keys, "checkpoint={every: 2, keep: 2}", recipe=recipe)
    weights = {name: tensor.clone() for name, tensor in exported(unbroken).items()}
    assert f" on {VENDOR} " in capsys.readouterr().out
    assert [step["train/mismatch_alarm"] for step in unbroken.metrics[1:]] == [0, 0, 0]
    assert all(step["train/grad_norm"] > 0 for step in unbroken.metrics[1:])

    (tmp_path / "checkpoints/step-000003").rename(tmp_path / "last checkpoint")
    unbroken.model_dir.rename(tmp_path / "unbroken model")
    resumed = train(tmp_path, *keys, recipe=recipe)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert without_timing(resumed.metrics) == without_timing(unbroken.metrics)
    assert all(tensor.equal(weights[name]) for name, tensor in exported(resumed).items())
    start, end = (plain_model(folder) for folder in (tmp_path / "base", resumed.model_dir))
    assert not start.lm_head.weight.equal(end.lm_head.weight)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", ""),
        ("qwen3_8", "rollout.placement=split cluster.devices_per_node=2"),
        ("qwen3_moe", f"{LAYOUTS['megatron']} algorithm.correction=dppo"),
    ],
)
def test_an_asynchronous_job_trains_on_stale_samples(family, keys, tmp_path):
    keys = [*keys.split(), "rollout.max_staleness=1"]
    steps = train(tmp_path, *keys, recipe=f"{family}/tiny").metrics[1:]
    assert max(step["train/max_staleness"] for step in steps) == 1
    assert {step["train/mismatch_alarm"] for step in steps if step["time/sync"]} == {0}
    assert all(step["train/grad_norm"] > 0 for step in steps)


@pytest.mark.full
@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("qwen3/tiny-ppo", "trainer.packing=false cluster.devices_per_node=2"),
        ("qwen3/tiny-dpo", "trainer.backend=megatron trainer.pp=2 cluster.devices_per_node=2"),
        ("qwen3_8/tiny-sft", "trainer.offload_params=true trainer.cp=2 cluster.devices_per_node=2"),
        ("qwen3_moe/tiny", "rollout.top_k=20 rollout.top_p=0.9 checkpoint.background=true"),
        ("qwen3_8/tiny-moe", f"{LAYOUTS['megatron']} trainer.ep=2"),
        ("qwen3_moe/tiny", "trainer.backend=megatron model.router_aux_loss_coef=0.01"),
    ],
)
def test_the_other_algorithms_and_options_rehearse(recipe, keys, capsys):
    rehearse(galley.load_recipe(recipe, keys.split()))
    assert "this host's stand-in" in capsys.readouterr().out


@pytest.mark.full
@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("qwen3_moe/tiny", "lora.rank=8 trainer.routing_replay=true algorithm.kl_coef=0.1"),
        (
            "qwen3_moe/tiny",
            f"lora.rank=4 trainer.routing_replay=true {LAYOUTS['megatron']} trainer.ep=2",
        ),
        ("qwen3_8/tiny-ppo", f"lora.rank=8 {LAYOUTS['fsdp2']} trainer.recompute=true"),
        ("qwen3_8/tiny-moe", f"lora.rank=8 trainer.routing_replay=true {LAYOUTS['fsdp2']}"),
        ("qwen3_8/tiny-distill", f"lora.rank=8 {LAYOUTS['megatron']}"),
    ],
)
def test_lora_replay_and_distillation_verify_and_rehearse(recipe, keys, capsys):
    loaded = galley.load_recipe(recipe, [*keys.split(), "optimizer.lr=0.01"])
    verdict = verify(loaded)
    assert verdict.passed, verdict
    rehearse(loaded)
    assert "this host's stand-in" in capsys.readouterr().out


@pytest.mark.full
def test_a_teacher_has_its_own_megatron_layout_unless_mindspeed_patches_it():
    keys = [*LAYOUTS["megatron"].split(), "algorithm.teacher_layout={backend: megatron, pp: 2}"]
    recipe = galley.load_recipe("qwen3/tiny-distill", keys)
    if VENDOR == "ascend":
        with pytest.raises(galley.InputError, match="share one layout"):
            verify(recipe)
    else:
        assert verify(recipe).passed

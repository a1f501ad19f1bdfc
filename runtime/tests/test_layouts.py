import re
import shutil

import pytest

import galley
from galley.model.critic import CriticModel
from galley.model.locate import model_config
from galley.model.source import SourceModel
from galley.ops.verify import comparison
from galley.ops.verify.reference import plain_model, worst_relative_error
from galley.ops.verify.rehearsal import rehearse
from galley.plan.checks import check_recipe
from galley.run.export import export_run
from galley.run.folder import RunFolder
from galley.weights.state_files import MOMENTS, SavedState
from support import faults
from support.adapters import layout_keys as overrides
from support.runs import cli, train

FAMILIES = ("smollm2", "qwen3", "qwen3_moe", "qwen3_8")


def recipe(family, layout):
    return galley.load_recipe(f"{family}/tiny", overrides(layout))


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, layout) for family in FAMILIES for layout in ("fsdp 2", "fsdp 2 cp=2")),
        ("qwen3", "fsdp 2 offload_params=true recompute=true"),
        ("qwen3", "fsdp 2 dtype=bfloat16"),
        ("qwen3", "megatron 2 tp=2"),
        ("qwen3", "megatron 2 pp=2"),
        ("qwen3", "megatron 2 cp=2"),
        ("qwen3", 'megatron 2 optimizer.lr_scale={"*.20.*":0.1}'),
        ("qwen3", "megatron 2 pp=2 vpp=2 recompute=true algorithm.kl_coef=0.1"),
        ("qwen3", "megatron 3 pp=3 first_stage_layers=8 packing=false model.path=Qwen/Qwen3-8B"),
        ("qwen3", "megatron 4 tp=2 pp=2 dtype=bfloat16"),
        ("smollm2", "megatron 3 tp=3"),
        ("qwen3_moe", "megatron 4 tp=2 pp=2 ep=2"),
        ("qwen3_moe", "megatron 2 tp=2"),
        ("qwen3_moe", "megatron 4 tp=2 ep=2 etp=2"),
        ("qwen3_8", "megatron 2 tp=2 sequence_parallel=false"),
        pytest.param("qwen3_8", "megatron 8 tp=8", marks=pytest.mark.slow),
        full("qwen3_8", "megatron 16 tp=4 pp=2 cp=2"),
        full("qwen3_8", "megatron 8 tp=2 pp=2 cp=2 vpp=2 recompute=true length_multiple=16"),
        full("qwen3_8", "megatron 10 cp=5"),
        full("qwen3_8", "megatron 4 tp=2 cp=2 dtype=bfloat16"),
        full("qwen3_8", "fsdp 4 cp=2 dtype=bfloat16 recompute=true"),
        full("qwen3_8", "fsdp 3 packing=false"),
        full("qwen3_moe", "megatron 16 tp=2 ep=8"),
        full("qwen3_moe", "megatron 8 cp=2 pp=2 ep=4 vpp=2 recompute=true"),
        full("qwen3_moe", "megatron 4 tp=2 ep=2 dtype=bfloat16"),
        full("qwen3_moe", "megatron 8 tp=8 etp=4"),
        full("qwen3_moe", "megatron 4 cp=2 etp=2 recompute=true"),
        full("qwen3_moe", "megatron 2 etp=2 recompute=true"),
        full("qwen3", "megatron 8 tp=2 pp=4 first_stage_layers=6 last_stage_layers=6"),
        full("smollm2", "megatron 12 tp=3 pp=2 cp=2"),
    ],
)
def test_layout_computes_what_transformers_computes(family, layout):
    verdict = comparison.verify(recipe(family, f"{layout} model.trim=null"))
    assert verdict.passed, verdict


@pytest.mark.parametrize("algorithm", ["", "-ppo", "-dpo", "-sft"])
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", "fsdp 2"),
        ("qwen3", "megatron 8 tp=2 pp=2 cp=2"),
        full("qwen3", "megatron 2 tp=2 sequence_parallel=false packing=false"),
        full("smollm2", "megatron 12 tp=3 pp=2 cp=2"),
        *(full(family, "megatron 8 tp=2 pp=2 cp=2") for family in FAMILIES[2:]),
        *(full(family, "fsdp 4 cp=2") for family in FAMILIES),
    ],
)
@pytest.mark.slow
def test_every_algorithm_verifies(family, layout, algorithm):
    keys = [*overrides(layout), "model.trim=null"]
    if not algorithm:
        keys.append(
            "algorithm={epochs: 2, ratio: sequence, loss_normalization: sequence, dual_clip: 2.0, "
            "importance_cap: 2.0, entropy_coef: 0.1, kl_coef: 0.1}"
        )
    verdict = comparison.verify(galley.load_recipe(f"{family}/tiny{algorithm}", keys))
    assert verdict.passed, verdict
    assert len(verdict.checks) == (6 if algorithm == "-ppo" else 3)


@pytest.mark.full
@pytest.mark.parametrize("algorithm", ["ppo", "dpo", "sft"])
@pytest.mark.parametrize("layout", ["fsdp 2", "megatron 4 tp=2 pp=2"])
def test_every_algorithm_rehearses(algorithm, layout, capsys):
    rehearse(galley.load_recipe(f"qwen3/tiny-{algorithm}", overrides(layout)))
    assert "The rehearsal passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        (faults.misscale_the_loss, ["gradients", "gradient norm"]),
        (faults.misplace_a_shard, ["log-probabilities", "gradients", "gradient norm"]),
    ],
)
def test_verify_finds_a_planted_fault(fault, failed, monkeypatch):
    start = comparison.start_workers

    def start_with_fault(*arguments, **options):
        workers = start(*arguments, **options)
        workers.call("planting", fault)
        return workers

    monkeypatch.setattr(comparison, "start_workers", start_with_fault)
    verdict = comparison.verify(recipe("qwen3", "megatron 2 tp=2"))
    assert [check.name for check in verdict.checks if not check.passed] == failed
    assert not verdict.passed


@pytest.mark.parametrize(
    ("family", "layout", "expected"),
    [
        ("qwen3_8", "megatron 16 tp=16", "TP 16 does not divide num_attention_heads 24"),
        ("qwen3_8", "megatron 6 tp=6", "neither divides num_key_value_heads 4"),
        ("qwen3_8", "megatron 6 tp=4", "TP 4 x PP 1 x CP 1 = 4 does not divide the 6 devices"),
        ("qwen3_8", "megatron 6 pp=3", "64 layers do not divide among 3 pipeline stages"),
        (
            "qwen3_8",
            "megatron 4 pp=4 last_stage_layers=8",
            "64 - 8 = 56 layers do not divide among 3",
        ),
        ("qwen3_8", "megatron 2 pp=2 vpp=3", "VPP 3 does not divide a stage's 32 layers"),
        ("qwen3_8", "megatron 2 vpp=2", "need a PP of 2 or more"),
        ("qwen3_8", "megatron 8 tp=4 cp=2 length_multiple=8", "TP 4 x CP 2 x 2 = 16"),
        ("qwen3_8", "fsdp 2 cp=2 packing=false", "CP 2 needs trainer.packing"),
        ("qwen3_8", "megatron 2 ep=2", "the model has none"),
        ("qwen3_moe", "megatron 6 ep=3", "EP 3 does not divide the 128 experts"),
        ("qwen3_moe", "megatron 4 pp=2 ep=4", "= 8 does not divide the 4 devices"),
        ("qwen3_moe", "megatron 2 tp=2 sequence_parallel=false", "need trainer.sequence_parallel"),
    ],
)
def test_a_bad_layout_is_refused_with_its_arithmetic_and_a_fix_that_works(family, layout, expected):
    layout += " model.trim=null"
    bad = recipe(family, layout)
    config = model_config(bad.model.path)
    with pytest.raises(galley.InputError, match=expected) as refusal:
        check_recipe(bad, config)
    fix = re.findall(r"\S+=\S+", str(refusal.value).partition("This would:")[2])
    check_recipe(recipe(family, " ".join([layout, *fix])), config)


def test_fsdp_refuses_megatrons_keys():
    with pytest.raises(galley.InputError, match="'tp' has no effect on fsdp"):
        recipe("qwen3", "fsdp 2 tp=2")


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("qwen3", "megatron 4 tp=2", "megatron 2 pp=2"),
        ("qwen3_moe", "megatron 2 ep=2", "megatron 2 tp=2 etp=2"),
        ("qwen3_8", "megatron 4 pp=2 vpp=2 tp=2", "megatron 2 cp=2"),
        ("qwen3", "fsdp 3", "fsdp 2 cp=2 offload_optimizer=true"),
        full("qwen3_moe", "fsdp 1", "fsdp 4 offload_params=true"),
        full("qwen3_8", "fsdp 2", "fsdp 1"),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_resumes_in_another_layout(family, first, second, tmp_path):
    def run(name, layout, steps):
        # Adam's default epsilon would blow rounding in near-zero gradients up to whole steps.
        keys = [
            f"run.steps={steps}",
            "optimizer.eps=1e-4",
            "algorithm.kl_coef=0.1",
        ]
        return train(tmp_path / name, *overrides(layout), *keys, recipe=f"{family}/tiny")

    def weights(folder):
        return dict(plain_model(folder).named_parameters())

    unbroken, halfway = run("unbroken", first, 4), weights(run("resumed", first, 2).model_dir)
    resumed = run("resumed", second, 4)
    for ours, theirs in zip(resumed.metrics[1:], unbroken.metrics[1:], strict=True):
        assert ours["train/reward"] == theirs["train/reward"]
        assert ours["train/grad_norm"] == pytest.approx(theirs["train/grad_norm"], rel=1e-4)
        assert ours["train/max_logprob_error"] < 2e-4

    def moved(run):
        return {name: w - halfway[name] for name, w in weights(run.model_dir).items() if w.ndim > 1}

    assert worst_relative_error(moved(resumed), moved(unbroken)) < 1e-2
    export_run(resumed.run_dir, tmp_path / "second", 2, "auto")
    assert all((w == halfway[name]).all() for name, w in weights(tmp_path / "second").items())


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("qwen3/tiny", "fsdp 2", "megatron 2 tp=2"),
        ("qwen3/tiny", "megatron 2 pp=2", "fsdp 2"),
        ("qwen3_moe/tiny-ppo", "fsdp 1", "megatron 1"),
        ("qwen3_8/tiny-ppo", "megatron 1", "fsdp 1"),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_resumes_on_the_other_backend(name, first, second, tmp_path, capsys):
    def run(folder, layout, steps):
        keys = [f"run.steps={steps}", "optimizer.eps=1e-4", "checkpoint.every=2"]
        keys += ["algorithm.critic_warmup_steps=0"] * ("ppo" in name)
        return train(tmp_path / folder, *overrides(layout), *keys, recipe=name)

    def state(run, role, step):
        model = (CriticModel if role == "critic" else SourceModel)(run.run_dir / "base")
        saved = SavedState(run.run_dir / f"checkpoints/step-{step:06d}" / role, model.tensors)
        kinds = {k: {n: saved.read(k, n) for n in model.tensors} for k in ("weight", *MOMENTS)}
        return saved.updates, kinds

    unbroken = run("unbroken", first, 4)
    shutil.copytree(unbroken.run_dir, tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/step-000004")
    RunFolder(tmp_path / "resumed").mark_exported(None)
    resumed = run("resumed", second, 4)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert RunFolder(resumed.run_dir).read_recipe().trainer.backend == second.split()[0]
    for ours, theirs in zip(resumed.metrics[1:], unbroken.metrics[1:], strict=True):
        assert ours["train/reward"] == theirs["train/reward"]
        assert ours["train/grad_norm"] == pytest.approx(theirs["train/grad_norm"], rel=1e-4)
    for role in ("policy", "critic") if "ppo" in name else ("policy",):
        (updates, ours), (expected, theirs) = state(resumed, role, 4), state(unbroken, role, 4)
        assert updates == expected
        for kind in MOMENTS:
            assert worst_relative_error(ours[kind], theirs[kind]) < 1e-3
        halfway = state(unbroken, role, 2)[1]["weight"]
        moved = (
            {n: w - halfway[n] for n, w in end["weight"].items() if w.ndim > 1}
            for end in (ours, theirs)
        )
        assert worst_relative_error(*moved) < 1e-2


@pytest.mark.full
def test_tiny_learns_on_megatron_as_on_one_rank(tmp_path):
    one, many = (
        galley.train(recipe("qwen3", f"{layout} run.dir={tmp_path / layout[:4]}")).metrics
        for layout in ("fsdp 1", "megatron 4 tp=2 pp=2")
    )
    assert [step["train/reward"] for step in many[1:6]] == [
        step["train/reward"] for step in one[1:6]
    ]
    assert min(one[-1]["val/accuracy"], many[-1]["val/accuracy"]) >= 0.8


@pytest.mark.slow
def test_rehearsal_says_what_was_real_and_leaves_nothing(tmp_path):
    keys = [
        "model.trim=null",
        "cluster.nodes=2",
        *overrides("megatron 1 pp=2 algorithm.kl_coef=0.1"),
    ]
    run = cli("train", "qwen3/tiny", *keys, "--rehearse", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "Resuming after step 2" in run.stdout
    assert re.search(
        r"(?s)Real:.*megatron PP2, on 2 ranks.*Substituted:.*random weights", run.stdout
    )
    assert not list(tmp_path.iterdir())
